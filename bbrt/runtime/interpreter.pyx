"""The loop that walks the op list."""
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint8_t

from bbrt.kernels.base.kernel cimport MAX_RANK, OBJECT, Call, Failure, Operand
from bbrt.runtime.arena cimport (
    ALLOCATE, APPEND, BIND, FREE, HOST, JUMP, KERNEL, LOOP, MOVE, READ_SIZES, REQUIRE, SET_SIZES, Arena, Instruction,
    Region, set_register,
)
from bbrt.runtime.arrays cimport make_array
from bbrt.runtime.allocation cimport allocate, append, free_all, free_chunk, holds_operands, move
from bbrt.runtime.pool cimport dispatch, now, scratch_stride
from bbrt.runtime.rehearsal cimport rehearse

from bbrt.errors import Error, GuardFailed, RunError, Timeout
from bbrt.program import storage_dtype

cnp.import_array()


cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread() nogil
    void PyEval_RestoreThread(PyThreadState* state) nogil


cdef enum:
    # Getting the GIL back beside a busy Python thread costs 5 ms, so a run keeps it until it has this much to do.
    GIL_NANOSECONDS = 100000
    CLOCK_NANOSECONDS = 200000      # of estimated work between looks at the clock
    SIGNAL_NANOSECONDS = 100000000  # between checks for Ctrl-C, which need the GIL
    SLICE_NANOSECONDS = 50000000    # per thread; a longer instruction runs in slices, so that it can be stopped

cdef struct Walk:
    Py_ssize_t position
    Py_ssize_t task          # the first that is left of a sliced instruction
    const int64_t* deadline  # which another thread may bring forward
    Tally* tallies           # or NULL
    PyThreadState* released
    Failure failure


cdef inline Failure run_slice(Arena arena, Instruction* instruction, Walk* state) noexcept nogil:
    cdef Call* call = &instruction.call
    cdef Py_ssize_t begin = state.task, end = call.early_tasks if begin < call.early_tasks else call.tasks, most
    cdef int threads = instruction.threads
    if call.nanoseconds > SLICE_NANOSECONDS:
        most = threads * (1 + <Py_ssize_t>(call.tasks * (SLICE_NANOSECONDS / call.nanoseconds)))
        end = min(end, begin + most)
    state.task = end if end < call.tasks else 0
    call.shared = arena.workspace.data + threads * scratch_stride(call)
    threads = min(<Py_ssize_t>threads, end - begin)
    if arena.rehearsed is not None and threads:
        with gil:
            return rehearse(instruction.definition, call, begin, end, threads, arena.workspace.data, arena.rehearsed)
    return dispatch(instruction.definition, call, begin, end, threads, arena.workspace.data)


cdef bint walk(Arena arena, Walk* state) noexcept nogil:
    """Runs until the end (True), or until something needs Python: a failure, a host call, the deadline or signals."""
    cdef Instruction* instruction
    cdef Call* call
    cdef Py_ssize_t position = state.position, next
    cdef double work = 0, next_look = GIL_NANOSECONDS
    cdef int64_t started = 0, time = 0
    cdef int64_t* counter
    cdef int index
    while position < arena.instruction_count:
        instruction = &arena.instructions[position]
        if instruction.is_skipped:
            position += 1
            continue
        call = &instruction.call
        next = position + 1
        work += call.nanoseconds
        if work > next_look:
            if state.released == NULL:
                state.released = PyEval_SaveThread()
            time = now()
            if started and time - started > SIGNAL_NANOSECONDS or state.deadline[0] < time:
                break
            started = started or time
            next_look = work + CLOCK_NANOSECONDS
        if state.tallies != NULL:
            time = now()
        if instruction.uses_heap and not holds_operands(instruction):
            arena.failed, state.failure = position, "an operand lies outside its memory"
            return False
        if instruction.kind != BIND:
            for index in range(call.input_count + call.output_count):
                call.operands[index].data = instruction.places[index].region.data + instruction.places[index].offset
        if instruction.kind == KERNEL:
            state.failure = run_slice(arena, instruction, state)
            next = position if state.task else next
        elif instruction.kind == BIND:
            if instruction.version != arena.version and position != 0:
                state.failure = arena.bind(position)
                if state.failure != NULL:
                    return False
        elif instruction.kind == READ_SIZES:
            for index in range(call.parameter_count):
                set_register(arena, call.parameters[index], (<int64_t*>call.operands.data)[index])
        elif instruction.kind == SET_SIZES:
            for index in range(0, call.parameter_count, 2):
                set_register(arena, call.parameters[index], call.parameters[index + 1])
        elif instruction.kind == JUMP:
            if call.input_count == 0 or not (<uint8_t*>call.operands[call.input_count - 1].data)[0]:
                next = call.parameters[0]
        elif instruction.kind == LOOP:
            counter = <int64_t*>call.outputs.data
            counter[0] += 1
            if counter[0] >= (<int64_t*>call.operands.data)[0] or not (<uint8_t*>call.operands[1].data)[0]:
                next = call.parameters[0]
        elif instruction.kind == ALLOCATE:
            state.failure = allocate(arena, instruction)
        elif instruction.kind == FREE:
            for index in range(call.input_count):
                free_chunk(arena, instruction.places[index].region)
        elif instruction.kind == MOVE:
            move(arena, instruction)
        elif instruction.kind == APPEND:
            state.failure = append(arena, instruction)
        elif instruction.kind == HOST:
            break
        if state.failure != NULL:
            arena.failed = position
            return False
        if state.tallies != NULL:
            state.tallies[position].nanoseconds += now() - time
            if state.task == 0:
                state.tallies[position].flops += call.flops
                state.tallies[position].traffic += call.traffic
        position = next
    state.position = position
    return position == arena.instruction_count


cdef cnp.ndarray view_of(Instruction* instruction, int index):
    """An array over an operand's memory, for the length of one host call."""
    cdef const Operand* operand = &instruction.call.operands[index]
    cdef Py_ssize_t strides[MAX_RANK]
    cdef cnp.dtype dtype = storage_dtype(operand.type)
    cdef int axis
    for axis in range(operand.rank):
        strides[axis] = operand.strides[axis] * operand.itemsize
    return make_array(
        dtype, operand.rank, operand.shape, strides,
        instruction.places[index].region.data + instruction.places[index].offset,
        cnp.NPY_ARRAY_WRITEABLE if index >= instruction.call.input_count else 0)


cdef set handles_in_memory(Arena arena):
    """What lies wherever an instruction keeps an object: every handle that is still needed, and some stale numbers."""
    cdef set handles = set()
    cdef Instruction* instruction
    cdef Region* region
    cdef Py_ssize_t position, offset
    cdef int index
    for position in range(arena.instruction_count):
        instruction = &arena.instructions[position]
        for index in range(instruction.call.input_count + instruction.call.output_count):
            region, offset = instruction.places[index].region, instruction.places[index].offset
            if instruction.call.operands[index].type == OBJECT and 0 <= offset <= region.capacity - 8:
                handles.add((<int64_t*>(region.data + offset))[0])
    return handles


cdef int call_host(Arena arena, object host, Py_ssize_t position) except -1:
    cdef Instruction* instruction = &arena.instructions[position]
    cdef int inputs = instruction.call.input_count
    operands = [(instruction.call.operands[index].type, view_of(instruction, index))
                for index in range(inputs + instruction.call.output_count)]
    try:
        host.call(instruction.call.parameters[0], operands[:inputs], operands[inputs:])
    except Exception as error:
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise RunError(f"{arena.program.sources[position]}: {cause}") from error
    if host.is_crowded(arena.instruction_count):
        host.keep_only(handles_in_memory(arena))
    return 0


cdef int raise_failure(Arena arena, Failure failure, object error_type) except -1:
    cdef Instruction* instruction = &arena.instructions[arena.failed]
    cdef Call* call = &instruction.call
    program = arena.program
    message, details = failure.decode(), [call.details[0], call.details[1]]
    if instruction.kind == REQUIRE and call.parameter_count >= 2 and 0 <= call.parameters[1] < len(program.messages):
        message = program.messages[call.parameters[1]]
        details = [call.parameters[index] for index in range(2, call.parameter_count)]
    if not message:
        failed = GuardFailed(f"{program.sources[arena.failed]}: it was not compiled for these sizes")
        failed.is_late = error_type is RunError
        raise failed
    for index, detail in enumerate(details):
        message = message.replace(f"{{{index}}}", str(detail))
    raise error_type(f"{program.sources[arena.failed] or 'the run'}: {message}")


cdef int interpret(Arena arena, object host, const int64_t* deadline, Tally* tallies) except -1:
    """Runs a program whose first stretch is bound. Each instruction adds to its entry of `tallies`, if given."""
    cdef Walk state = Walk(1, 0, deadline, tallies, NULL, NULL)
    cdef bint finished
    cdef int64_t started
    free_all(arena)
    while True:
        finished = walk(arena, &state)
        if state.released != NULL:
            PyEval_RestoreThread(state.released)
            state.released = NULL
        if finished:
            return 0
        if state.failure != NULL:
            raise_failure(arena, state.failure, RunError)
        PyErr_CheckSignals()
        started = now()
        if deadline[0] < started:
            cause = "passed its time limit" if deadline[0] else "was cancelled"
            raise Timeout(f"the run {cause} at {arena.program.sources[state.position] or 'a jump'}")
        if arena.instructions[state.position].kind == HOST:
            call_host(arena, host, state.position)
            if tallies != NULL:
                tallies[state.position].nanoseconds += now() - started
            state.position += 1
