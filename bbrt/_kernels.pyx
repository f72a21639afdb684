"""The kernel table: finds kernels by name, and checks each call against its kernel's contract."""
from libc.stdint cimport uint32_t

from bbrt.kernels.base.kernel cimport (
    BFLOAT16, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, INT16, INT32, INT64, MAX_NESTED, OBJECT, STRING, UINT16,
    UINT32, UINT64, Call, ChainStep, Failure, Nest, Operand, Prepare, Run, last_size, mismatch, row_stride_of,
)

from bbrt._libraries import module_of
from bbrt.errors import ModelError
from bbrt.program import ELEMENT_NAMES


cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* result)
    bint multiply_overflows "__builtin_mul_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* result)


cdef enum:
    DENSE, MATRIX, ROWS, STRIDED

cdef dict LAYOUTS = {"dense": DENSE, "matrix": MATRIX, "rows": ROWS, "strided": STRIDED}
cdef dict table = {}

CHAIN_STEP = ChainStep(0, 0, 0, 0, 0, 0)


cdef class Contract:
    """What a kernel takes and gives, by name, and what the compiler may do with it.

    `inputs` and `outputs` each list a `rule` for every field of a struct of Operands, in any order. A lone input, which
    is called x, or a lone output needs no struct, and is given as the text of its rule.

    A rule reads "float32|float64:rows" or "int64:dense:1": the types ("any", or "same" as the first input), the layout,
    and optionally the rank. "dense" is C order; "rows" asks only that the last axis be contiguous; "matrix" also that
    those rows lie evenly apart; "strided" asks nothing.

    `parameters` is a blank struct of int64_t, double and further such structs, which Cython turns into a dict. Its last
    field may be an array of length REPEATED. The field before that counts its items, and callers leave it out.

        takes_epilogue  it runs the call's chain on its output
        takes_addend    it adds its input `addend`, unless that is of rank 0
        overwrites      the inputs whose memory its output may take; "chain_inputs" stands for those of its chain
        pure            it may be folded, or merged with a call that has the same arguments

    A kernel with a parameter called `activation` applies that, as products/activation.pxd describes.
    """

    def __cinit__(self, *, inputs=(), outputs=(), dict parameters=None, bint takes_epilogue=False,
                  bint takes_addend=False, overwrites=(), bint pure=True):
        cdef Definition* definition = &self.definition
        self.inputs, self.input_layouts = read_rules(definition, 0, inputs, "x")
        self.outputs, self.output_layouts = read_rules(definition, len(self.inputs), outputs, "y")
        self.parameters, self.overwrites = parameters or {}, tuple(overwrites)
        self.takes_epilogue, self.takes_addend, self.pure = takes_epilogue, takes_addend, pure
        definition.inputs, definition.outputs = len(self.inputs), len(self.outputs)
        definition.takes_epilogue = takes_epilogue
        for name, blank in self.parameters.items():
            if self.repeated:
                raise TypeError(f"the parameter {name} follows one that repeats")
            if isinstance(blank, list):
                self.repeated, definition.repeat_size = name, count_numbers(blank[0])
            else:
                self.counter = name
                definition.parameters += count_numbers(blank)
        if not self.repeated:
            self.counter = None
        elif not (self.counter or "").endswith("count"):
            raise TypeError(f"the parameter {self.repeated} does not follow its count")

    def accepts(self, list inputs, list outputs):
        """Whether it takes operands of these element types."""
        if len(inputs) < self.definition.inputs or len(outputs) != self.definition.outputs:
            return False
        types = inputs[:self.definition.inputs] + outputs
        for index in range(len(types)):
            if not allows(&self.definition.rules[index], types[index], types[0]):
                return False
        return True

    def start_of(self, str parameter) -> int:
        """How many of an instruction's parameters come before this one."""
        cdef int start = 0
        for name, blank in self.parameters.items():
            if name == parameter:
                return start
            start += count_numbers(blank)
        raise KeyError(parameter)


cdef class Kernel:
    """A contract, and the functions that keep it."""


cdef int count_numbers(object blank) except -1:
    cdef int count = 0
    if type(blank) is int or type(blank) is float:
        return 1
    if type(blank) is not dict:
        raise TypeError("a parameter must be an int64_t, a double or a struct of them")
    for field in (<dict>blank).values():
        count += count_numbers(field)
    return count


cdef bint allows(const Rule* rule, int type, int first_type) noexcept nogil:
    return rule.types >> type & 1 if rule.types else type == first_type


cdef str parse_rule(str text, Rule* rule):
    types, layout, *rank = text.split(":")
    rule.types = 0
    if types == "any":
        rule.types = ~rule.types
    elif types != "same":
        for name in types.split("|"):
            rule.types |= (<uint32_t>1) << <int>ELEMENT_NAMES.index(name)
    rule.layout = LAYOUTS[layout]
    rule.rank = int(rank[0]) if rank else -1
    return layout


cdef tuple read_rules(Definition* definition, int first, object rules, str lone_name):
    """Fills in the rules from `first` on, in the order of their fields, and gives the names and the layouts."""
    cdef list names = [], layouts = []
    cdef list fields = [(0, lone_name, rules)] if isinstance(rules, str) else sorted(rules)
    cdef Py_ssize_t index, address
    if first + len(fields) > MAX_RULES:
        raise TypeError("a kernel has too many operands")
    for index, (address, path, text) in enumerate(fields):
        names.append((<str>path).rpartition(".")[2])
        if address != <Py_ssize_t>fields[0][0] + index * <Py_ssize_t>sizeof(Operand):
            raise TypeError(f"the operand before {names[index]} has no rule, or two")
        layouts.append(parse_rule(text, &definition.rules[first + index]))
    return tuple(names), tuple(layouts)


cdef int declare(str name, Prepare prepare, Run run, size_t plan_bytes, Contract contract) except -1:
    """Adds the kernel `family.name`."""
    cdef Kernel kernel = Kernel()
    kernel.contract, kernel.definition = contract, contract.definition
    kernel.definition.prepare, kernel.definition.run, kernel.definition.plan_bytes = prepare, run, plan_bytes
    table[name] = kernel
    return 0


cpdef Kernel find(str name):
    """The kernel `family.name`. A family loads when it is first needed."""
    if name not in table and (module := module_of(name.partition(".")[0])):
        __import__(module)
    if name not in table:
        raise ModelError(f"there is no kernel {name!r}")
    return table[name]


cdef int itemsize_of(int type) noexcept nogil:
    if type in (FLOAT32, INT32, UINT32):
        return 4
    if type in (OBJECT, STRING, INT64, UINT64, FLOAT64, COMPLEX64):
        return 8
    if type in (UINT16, INT16, FLOAT16, BFLOAT16):
        return 2
    return 16 if type == COMPLEX128 else 1


cdef bint is_dense(const Operand* operand) noexcept nogil:
    cdef Py_ssize_t expected = 1
    cdef int axis
    for axis in range(operand.rank - 1, -1, -1):
        if operand.shape[axis] != 1 and operand.strides[axis] != expected:
            return operand.size == 0
        expected *= operand.shape[axis]
    return True


cdef bint measure(Operand* operand) noexcept nogil:
    """Fills in size and span. False if anything is negative, or so large that a kernel's arithmetic could overflow."""
    cdef Py_ssize_t size = 1, span = 1, reach = 0, limit = (<Py_ssize_t>1) << 48
    cdef bint empty = False
    cdef int axis
    for axis in range(operand.rank):
        if operand.shape[axis] == 0:
            empty = True
        elif (operand.shape[axis] < 0 or operand.strides[axis] < 0
              or multiply_overflows(size, operand.shape[axis], &size)
              or multiply_overflows(operand.shape[axis] - 1, operand.strides[axis], &reach)
              or add_overflows(span, reach, &span)):
            return False
    operand.size = 0 if empty else size
    operand.span = 0 if empty else span
    return size < limit and span < limit


cdef bint obeys(const Rule* rule, const Operand* operand, const Operand* first) noexcept nogil:
    if not allows(rule, operand.type, first.type):
        return False
    if rule.rank >= 0 and operand.rank != rule.rank:
        return False
    if rule.layout == MATRIX and row_stride_of(operand) < 0:
        return False
    if rule.layout == MATRIX or rule.layout == ROWS:
        return operand.size == 0 or last_size(operand) == 1 or operand.strides[operand.rank - 1] == 1
    return rule.layout == STRIDED or is_dense(operand)


cdef bint find_chain(const Definition* definition, Call* call) noexcept nogil:
    """False unless the parameters are the kernel's own, and then whole steps of a chain if it takes one."""
    cdef int own = definition.parameters, left = call.parameter_count - own, step_size = sizeof(ChainStep) // 8
    cdef int repeated = 0
    if definition.repeat_size:
        if not 0 <= call.parameters[own - 1] <= left // definition.repeat_size:
            return False
        repeated = call.parameters[own - 1] * definition.repeat_size
    call.chain_inputs = call.operands + definition.inputs
    call.chain_steps = <const ChainStep*>(call.parameters + own + repeated)
    call.chain_step_count = (left - repeated) // step_size
    return left == repeated or definition.takes_epilogue and (left - repeated) % step_size == 0


cdef Failure prepare_call(const Definition* definition, Call* call) noexcept nogil:
    cdef int index
    cdef Failure failure
    if (call.output_count != definition.outputs or call.parameter_count < definition.parameters
            or call.input_count < definition.inputs
            or call.input_count > definition.inputs and not definition.takes_epilogue
            or not find_chain(definition, call)):
        return mismatch()
    for index in range(definition.inputs):
        if not obeys(&definition.rules[index], &call.operands[index], call.operands):
            return mismatch()
    for index in range(definition.outputs):
        if not obeys(&definition.rules[definition.inputs + index], &call.outputs[index], call.operands):
            return mismatch()
    call.tasks = 1
    call.early_tasks = call.scratch_bytes = call.shared_bytes = 0
    call.flops = call.traffic = call.nanoseconds = 0
    for index in range(call.input_count + call.output_count):
        call.traffic += min(call.operands[index].size, call.operands[index].span) * call.operands[index].itemsize
    failure = definition.prepare(call)
    if call.nanoseconds == 0:
        call.nanoseconds = 20 + call.flops / 100 + call.traffic / 50  # a typical core, working from its caches
    return failure


cdef bint plan_nest(Nest* nest, const Operand* operands, int count, int inner_axes) noexcept nogil:
    """Plans loops over the last operand's shape, less its `inner_axes` last axes. False unless the others broadcast."""
    cdef const Operand* whole = &operands[count - 1]
    cdef int axis, own_axis, index
    cdef bint merges
    cdef Py_ssize_t* strides
    if count > MAX_NESTED:
        return False
    for index in range(count):
        if not inner_axes <= operands[index].rank <= whole.rank:
            return False
    nest.rank, nest.operands, nest.size = 0, count, 1
    for axis in range(whole.rank - inner_axes):
        strides = nest.strides[nest.rank]
        merges = nest.rank > 0
        for index in range(count):
            own_axis = axis - whole.rank + operands[index].rank
            if own_axis < 0 or operands[index].shape[own_axis] == 1:
                strides[index] = 0
            elif operands[index].shape[own_axis] == whole.shape[axis]:
                strides[index] = operands[index].strides[own_axis]
            else:
                return False
            merges = merges and nest.strides[nest.rank - 1][index] == strides[index] * whole.shape[axis]
        nest.size *= whole.shape[axis]
        if whole.shape[axis] == 1:
            continue
        if merges:
            nest.shape[nest.rank - 1] *= whole.shape[axis]
            for index in range(count):
                nest.strides[nest.rank - 1][index] = strides[index]
        else:
            nest.shape[nest.rank] = whole.shape[axis]
            nest.rank += 1
    if nest.rank == 0:
        nest.rank, nest.shape[0] = 1, 1
        for index in range(count):
            nest.strides[0][index] = 0
    return True
