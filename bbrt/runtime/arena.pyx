"""One caller's copy of a program: its registers, scratch memory and bound plans.

Nothing in a program is trusted. Decoding checks every index, and `bind` checks every operand against its region;
the interpreter checks those on the heap.
"""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.mman cimport munmap
from posix.stdlib cimport posix_memalign

from bbrt._kernels cimport Kernel, find, is_dense, itemsize_of, measure, prepare_call
from bbrt.kernels.base.kernel cimport (
    BOOL, INT64, MAX_RANK, TYPE_COUNT, Call, Failure, Operand, ceiling_divide, fail, mismatch,
)
from bbrt.runtime.heap cimport Hole, map_pages
from bbrt.runtime.pool cimport MAX_THREADS, scratch_stride, threads_for
from bbrt.runtime.shares cimport read
from bbrt.runtime.sizes cimport ADD, BROADCAST, FLOOR_DIVIDE, MAX, MIN, MULTIPLY, SCALE, SELECT, SizeStep, evaluate

from bbrt.errors import ModelError

cnp.import_array()

BUILT_INS = {"bind": BIND, "require": REQUIRE, "read_sizes": READ_SIZES, "set_sizes": SET_SIZES, "jump": JUMP,
             "loop": LOOP, "allocate": ALLOCATE, "free": FREE, "move": MOVE, "append": APPEND, "host": HOST}
STEP_OPERATIONS = {"add": ADD, "multiply": MULTIPLY, "floor_divide": FLOOR_DIVIDE, "min": MIN, "max": MAX,
                   "broadcast": BROADCAST, "select": SELECT, "scale": SCALE}


cdef enum:
    MAPPED_BYTES = 65536  # from here up, memory comes from the system, so that freeing it gives it back
    OVERSHOOT_BYTES = 65536  # how far a tile may prefetch past the panels in its scratch: four more of them
    PAGE_BYTES = 4096
    TOUCHED_BYTES = 1 << 28  # more scratch than this is not for tiles, and may be mostly spare

cdef Py_ssize_t LARGEST = 2**56  # so that a product with the thread count cannot overflow


cdef char* acquire(Py_ssize_t size) noexcept nogil:
    cdef void* data = NULL
    if size < MAPPED_BYTES:
        return <char*>data if posix_memalign(&data, 64, size) == 0 else NULL
    return map_pages(size)


cdef void touch(const Region* region) noexcept nogil:
    """A prefetch from a page that was never used walks the page tables every time, which can triple a kernel's time.

    Reading is enough to prevent that, and takes no memory.
    """
    cdef Py_ssize_t page
    for page in range(ceiling_divide(min(region.capacity - 7, <Py_ssize_t>TOUCHED_BYTES), PAGE_BYTES)):
        read(<int64_t*>(region.data + page * PAGE_BYTES))


cdef void release(Region* region) noexcept nogil:
    if region.is_on_heap:
        return
    if region.capacity >= MAPPED_BYTES:
        munmap(region.data, region.capacity)
    elif region.capacity:
        free(region.data)
    region.data, region.capacity = NULL, 0


cdef inline int expect(bint condition, str what) except -1:
    if not condition:
        raise ModelError(f"the op list is damaged: {what}")
    return 0


cdef bint is_scalar(const Operand* operand, int type) noexcept nogil:
    return operand.type == type and operand.size == 1


cdef bint names_region(const Instruction* instruction, int index) noexcept nogil:
    """Whether an operand only stands for a region on the heap, and is neither read nor written as it is described."""
    return instruction.kind in (ALLOCATE, FREE, MOVE) or instruction.kind == APPEND and index == 2


@cython.final
cdef class Arena:
    def __cinit__(self, program, int threads, Py_ssize_t max_memory):
        cdef cnp.ndarray code = program.code, steps = program.steps, registers = program.registers, constant
        cdef Py_ssize_t index, position = 0
        cdef const SizeStep* step
        self.program, self.threads, self.max_memory, self.owned = program, threads, max_memory, []
        self.version = 1
        self.register_count, self.step_count = registers.size, steps.size // 5
        self.registers = <int64_t*>self.allocate(registers.nbytes)
        memcpy(self.registers, registers.data, registers.nbytes)
        self.steps = <const SizeStep*>steps.data
        for index in range(self.step_count):
            step = &self.steps[index]
            expect(0 <= step.operation <= SCALE and min(step.target, step.a, step.b, step.c) >= 0
                   and max(step.target, step.a, step.b, step.c) < self.register_count, "a size step is out of range")

        expect(len(program.constants) <= program.region_count <= code.size + len(program.constants)
               + len(program.inputs) + len(program.outputs), "its count of regions is wrong")
        self.regions = <Region*>self.allocate(program.region_count * sizeof(Region))
        self.region_count = program.region_count
        for index in range(len(program.constants), self.region_count):
            self.regions[index].is_scratch = self.regions[index].is_writable = True
        for index, constant in enumerate(program.constants):
            self.regions[index].data, self.regions[index].size = constant.data, constant.nbytes
        for number, port in enumerate(program.inputs + program.outputs):
            expect(0 <= port.region < self.region_count and self.regions[port.region].is_scratch
                   and 0 <= port.element < TYPE_COUNT and len(port.shape) == len(port.axes) <= MAX_RANK
                   and all([0 <= axis < self.register_count for axis in port.axes])
                   and -1 <= port.default < len(program.constants), f"the port {port.name!r} is out of range")
            self.regions[port.region].is_writable = number >= len(program.inputs)
            self.regions[port.region].is_scratch = number >= len(program.inputs) and port.late

        self.kernels = [None if name in BUILT_INS else find(name) for name in program.kernels]
        kinds = [BUILT_INS.get(name, KERNEL) for name in program.kernels]
        self.instruction_count = len(program.sources)
        self.instructions = <Instruction*>self.allocate(self.instruction_count * sizeof(Instruction))
        for index in range(self.instruction_count):
            position += self.decode(&self.instructions[index], <const int64_t*>code.data + position,
                                    code.size - position, kinds)
        expect(position == code.size and self.instruction_count > 0 and self.instructions[0].kind == BIND,
               "its length or its start is wrong")
        self.find_heap_regions()

    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.region_count):
            release(&self.regions[index])
        release(&self.workspace)
        if self.heap.mapped:
            munmap(self.heap.data, self.heap.mapped)

    cdef void* allocate(self, Py_ssize_t size) except NULL:
        """Zeroed memory that lives as long as the arena."""
        cdef cnp.npy_intp length = size // 8 + 1
        cdef cnp.ndarray block = cnp.PyArray_ZEROS(1, &length, cnp.NPY_INT64, 0)
        self.owned.append(block)
        return block.data

    cdef Py_ssize_t decode(self, Instruction* instruction, const int64_t* code, Py_ssize_t available,
                           list kinds) except -1:
        """Reads one instruction, as program.py describes it, and returns its length."""
        cdef Call* call = &instruction.call
        cdef Py_ssize_t position = 4, index, at, count, rank, axes = 0, plan_bytes = 0
        cdef char* memory
        expect(available >= 4 and 0 <= code[0] < len(kinds) and min(code[1], code[2], code[3]) >= 0
               and max(code[1], code[2], code[3]) < min(available, 1 << 24), "an instruction is out of range")
        instruction.kind = kinds[code[0]]
        if instruction.kind == KERNEL:
            instruction.definition = &(<Kernel>self.kernels[code[0]]).definition
            plan_bytes = instruction.definition.plan_bytes
        call.input_count, call.output_count, call.parameter_count = code[1], code[2], code[3]
        count = code[1] + code[2]
        for index in range(count):
            expect(position + 4 <= available, "an operand is cut short")
            rank = code[position + 3]
            expect(0 <= code[position] < TYPE_COUNT and 0 <= code[position + 1] < self.region_count
                   and 0 <= code[position + 2] < self.register_count and 0 <= rank <= MAX_RANK
                   and position + 4 + 2 * rank <= available, "an operand is out of range")
            expect(index < call.input_count or self.regions[code[position + 1]].is_writable, "an output is read-only")
            for at in range(position + 4, position + 4 + 2 * rank):
                expect(0 <= code[at] < self.register_count, "a size is out of range")
            position += 4 + 2 * rank
            axes += rank
        expect(position + call.parameter_count <= available, "the parameters are cut short")
        for at in range(position, position + call.parameter_count):
            expect(0 <= code[at] < self.register_count, "a parameter is out of range")
        instruction.parameter_registers = &code[position]

        memory = <char*>self.allocate(
            count * (sizeof(Operand) + sizeof(Place)) + (2 * axes + call.parameter_count) * 8 + plan_bytes)
        call.operands = <Operand*>memory
        call.outputs = call.operands + call.input_count
        instruction.places = <Place*>(call.operands + count)
        call.parameters = <int64_t*>(instruction.places + count)
        memory = <char*>(call.parameters + call.parameter_count)
        position = 4
        for index in range(count):
            rank = code[position + 3]
            instruction.places[index].code = &code[position]
            instruction.places[index].region = &self.regions[code[position + 1]]
            call.operands[index].type, call.operands[index].rank = code[position], rank
            call.operands[index].itemsize = itemsize_of(code[position])
            call.operands[index].shape = <Py_ssize_t*>memory
            call.operands[index].strides = <Py_ssize_t*>memory + rank
            memory += 2 * rank * 8
            position += 4 + 2 * rank
        call.plan, call.threads = memory, min(self.threads, <int>MAX_THREADS)
        return position + call.parameter_count

    cdef int find_heap_regions(self) except -1:
        """Marks the regions that instructions allocate, and the instructions that use them."""
        cdef Instruction* instruction
        cdef Region* region
        cdef Py_ssize_t position
        cdef int index
        self.heap_regions = <Region**>self.allocate(self.region_count * sizeof(Region*))
        for position in range(self.instruction_count):
            instruction = &self.instructions[position]
            for index in range(instruction.call.input_count + instruction.call.output_count):
                region = instruction.places[index].region
                if names_region(instruction, index) and not region.is_on_heap:
                    expect(region.is_scratch, "it allocates memory that is not scratch")
                    region.is_on_heap, region.size = True, LARGEST
                    self.heap_regions[self.heap_region_count] = region
                    self.heap_region_count += 1
        self.heap.holes = <Hole*>self.allocate((self.heap_region_count + 1) * sizeof(Hole))  # one for `append`
        for position in range(self.instruction_count):
            instruction = &self.instructions[position]
            for index in range(instruction.call.input_count + instruction.call.output_count):
                instruction.uses_heap |= instruction.places[index].region.is_on_heap
        return 0

    cdef int select(self, bytes selection) except -1:
        """Skips the instructions that are not flagged, and those that only a skipped `bind` would prepare."""
        cdef cnp.ndarray registers = self.program.registers
        cdef Instruction* instruction
        cdef Py_ssize_t position, index
        cdef bint is_bound = True
        for index in range(self.region_count):
            self.regions[index].is_used = False
        for position in range(1, self.instruction_count):
            instruction = &self.instructions[position]
            instruction.is_skipped = selection is not None and not selection[position]
            if instruction.kind == BIND:
                is_bound = not instruction.is_skipped
            instruction.is_skipped |= not is_bound
            for index in range(instruction.call.input_count + instruction.call.output_count):
                instruction.places[index].region.is_used |= not instruction.is_skipped
        memcpy(self.registers, registers.data, self.register_count * 8)  # sizes that are no longer read go back to 0
        self.selection = selection
        self.version += 1
        return 0

    cdef Failure admit(self, double extra, Call* call) noexcept nogil:
        """Fails if the limit leaves no room for `extra` more bytes."""
        if self.allocated + extra <= self.max_memory:
            return NULL
        self.exhausted = True
        return fail(call, "it needs {0} bytes of memory, over the limit of {1}",
                    <int64_t>min(self.allocated + extra, 9e18), self.max_memory)

    cdef Failure refuse(self, Py_ssize_t size, Call* call) noexcept nogil:
        self.exhausted = True
        return fail(call, "{0} bytes of memory could not be allocated", size, 0)

    cdef Failure grow(self, Region* region, Py_ssize_t size, Call* call) noexcept nogil:
        """Makes a region hold `size` bytes. Regions never shrink, so plans that are already bound stay in bounds."""
        cdef Py_ssize_t previous = region.capacity
        cdef char* data
        cdef Failure failure
        if size <= previous:
            return NULL
        failure = self.admit(size - previous, call)
        if failure != NULL:
            return failure
        data = acquire(size)
        if data == NULL:
            return self.refuse(size, call)
        release(region)
        region.data, region.capacity, region.size = data, size, max(size, region.size)
        self.allocated += size - previous
        if region == &self.workspace:
            touch(region)
        return NULL

    cdef Failure prepare(self, Instruction* instruction) noexcept nogil:
        cdef Call* call = &instruction.call
        cdef const int64_t* parameters = call.parameters
        cdef Operand* operand
        cdef Place* place
        cdef int index, axis, kind = instruction.kind, inputs = call.input_count, count = call.parameter_count
        cdef Py_ssize_t size
        cdef bint valid
        cdef Failure failure
        for index in range(count):
            call.parameters[index] = self.registers[instruction.parameter_registers[index]]
        for index in range(inputs + call.output_count):
            operand, place = &call.operands[index], &instruction.places[index]
            place.offset = self.registers[place.code[2]]
            for axis in range(operand.rank):
                operand.shape[axis] = self.registers[place.code[4 + axis]]
                operand.strides[axis] = self.registers[place.code[4 + operand.rank + axis]]
            if not measure(operand):
                return "a size is negative or too large"
            if operand.span == 0:
                place.offset = 0
            elif (place.offset < 0 or place.offset & (operand.itemsize - 1)
                  or operand.span * operand.itemsize > place.region.size - place.offset):
                return "an operand lies outside its memory"
            elif index >= inputs and operand.size > operand.span:
                return "an output overlaps itself"
            if place.region.is_on_heap and not names_region(instruction, index):
                place.chunk_needed = place.offset + operand.span * operand.itemsize
        if kind == KERNEL:
            failure = prepare_call(instruction.definition, call)
            if failure != NULL:
                return failure
            if not (0 <= call.scratch_bytes < LARGEST and 0 <= call.shared_bytes < LARGEST and call.tasks < LARGEST):
                return "a size is too large"
            instruction.threads = threads_for(call)
            size = instruction.threads * scratch_stride(call) + call.shared_bytes
            self.workspace.size = max(self.workspace.size, size + min(call.scratch_bytes, <Py_ssize_t>OVERSHOOT_BYTES))
            return NULL
        call.nanoseconds = 5
        if kind == REQUIRE:
            valid = count >= 2
            if valid and parameters[0] == 0:
                return "a requirement failed"
        elif kind == READ_SIZES:
            valid = (inputs == 1 and call.operands.type == INT64 and call.operands.size == count
                     and is_dense(call.operands))
            for index in range(count):
                valid = valid and 0 <= parameters[index] < self.register_count
        elif kind == SET_SIZES:
            valid = count % 2 == 0
            for index in range(0, count, 2):
                valid = valid and 0 <= parameters[index] < self.register_count
        elif kind == JUMP or kind == LOOP:
            valid = (count == 1 and 0 <= parameters[0] < self.instruction_count
                     and self.instructions[parameters[0]].kind == BIND
                     and (inputs == 0 or is_scalar(&call.operands[inputs - 1], BOOL)))
            if kind == LOOP:
                valid = (valid and inputs == 2 and call.output_count == 1 and is_scalar(call.operands, INT64)
                         and is_scalar(call.outputs, INT64))
        elif kind == ALLOCATE or kind == MOVE:
            valid = (call.output_count == 1 and (inputs <= 1 and count == 1 + inputs if kind == ALLOCATE else
                                                 inputs == count == 1)
                     and (inputs == 0 or instruction.places[0].region != instruction.places[1].region))
            if valid and not 0 <= parameters[0] < LARGEST:
                return "a size is negative or too large"
        elif kind == FREE:
            valid = True
        elif kind == APPEND:
            valid = (inputs == 2 and call.output_count == 1 and is_dense(call.operands)
                     and is_scalar(&call.operands[1], INT64)
                     and instruction.places[0].region != instruction.places[2].region)
        else:
            valid = count == 1
        return NULL if valid else mismatch()

    cdef Failure bind(self, Py_ssize_t position) noexcept nogil:
        """Readies the stretch that starts at `position` for the present sizes."""
        cdef Failure failure = self.bind_stretch(position)
        cdef Py_ssize_t index
        if failure == NULL:
            self.instructions[position].version = self.version
            return NULL
        for index in range(self.region_count):  # forget what was asked for and not allocated
            if self.regions[index].is_scratch and not self.regions[index].is_on_heap:
                self.regions[index].size = self.regions[index].capacity
        self.workspace.size = self.workspace.capacity
        self.version += 1
        return failure

    cdef Failure bind_stretch(self, Py_ssize_t position) noexcept nogil:
        cdef Call* call = &self.instructions[position].call
        cdef const int64_t* code = self.instructions[position].parameter_registers
        cdef int64_t* registers = self.registers
        cdef int64_t first_step, last_step, number
        cdef Py_ssize_t index, size
        cdef double extra = 0
        cdef Region* region
        cdef Failure failure = NULL
        self.failed = position
        if call.parameter_count < 2 or call.parameter_count % 2:
            return mismatch()
        first_step, last_step = registers[code[0]], registers[code[1]]
        if not 0 <= first_step <= last_step <= self.step_count:
            return mismatch()
        for index in range(first_step, last_step):
            if not evaluate(&self.steps[index], registers):
                return "a size is too large"
        for index in range(2, call.parameter_count, 2):
            number = registers[code[index]]
            if not 0 <= number < self.region_count or not self.regions[number].is_writable:
                return mismatch()
            region = &self.regions[number]
            if region.is_on_heap or position != 0:  # regions are sized once, before the run
                return mismatch()
            size = max(registers[code[index + 1]], region.size if region.is_scratch else 0)
            if size < region.size:  # later stretches were checked against the old size
                self.version += 1
            region.size = size
            if region.is_scratch or region.is_used or self.selection is None:
                extra += size - region.capacity
        for index in range(position + 1, self.instruction_count):
            if self.instructions[index].kind == BIND:
                break
            if self.instructions[index].is_skipped:
                continue
            self.failed = index
            failure = self.prepare(&self.instructions[index])
            if failure != NULL:
                return failure
        self.failed = position
        failure = self.admit(extra + (self.workspace.size - self.workspace.capacity), call)
        for index in range(2, call.parameter_count, 2):
            region = &self.regions[registers[code[index]]]
            if region.is_scratch and failure == NULL:
                failure = self.grow(region, region.size, call)
        return failure if failure != NULL else self.grow(&self.workspace, self.workspace.size, call)
