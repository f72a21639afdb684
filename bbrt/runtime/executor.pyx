"""A call: arrays in, the op list run on an arena, arrays out. Usual inputs never leave NumPy's C API."""
cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from bbrt.kernels.kernel cimport MAX_RANK, OBJECT, STRING, Failure
from bbrt.runtime.arena cimport Arena, Region, set_register
from bbrt.runtime.arrays cimport make_array
from bbrt.runtime.interpreter cimport interpret, raise_failure
from bbrt.runtime.pool cimport now

import numpy as np

from bbrt.errors import InputError, ModelError, RunError
from bbrt.program import MAX_AXIS
from bbrt.runtime import arguments
from bbrt.runtime.host import Host, storage_dtype

cnp.import_array()


cdef enum:
    IDLE_ARENAS = 2

cdef Py_ssize_t LONGEST_AXIS = MAX_AXIS


@cython.final
cdef class Binding:
    """A port, in the form that a call needs."""

    cdef object port
    cdef str name
    cdef cnp.dtype dtype
    cdef readonly bint holds_handles
    cdef bint late
    cdef int rank
    cdef Py_ssize_t region
    cdef Py_ssize_t axes[MAX_RANK]
    cdef Py_ssize_t fixed[MAX_RANK]  # -1 for an open axis

    def __cinit__(self, port):
        self.port, self.name, self.region, self.late, self.rank = port, port.name, port.region, port.late, len(port.axes)
        self.dtype = storage_dtype(port.element)
        self.holds_handles = port.element in (OBJECT, STRING)
        for axis, size in enumerate(port.shape):
            self.axes[axis], self.fixed[axis] = port.axes[axis], size if isinstance(size, int) else -1

    cdef bint is_ready(self, object value):
        return (cnp.PyArray_CheckExact(value) and (<cnp.ndarray>value).descr is self.dtype and not self.holds_handles
                and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value) and (<cnp.ndarray>value).ndim == self.rank)

    cdef int attach_input(self, Arena arena, cnp.ndarray array) except -1:
        cdef Region* region = &arena.regions[self.region]
        cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array), length
        cdef int axis
        for axis in range(self.rank):
            length = array.shape[axis]
            if length != self.fixed[axis] and self.fixed[axis] >= 0 or length > LONGEST_AXIS:
                raise arguments.wrong_shape(self.port, array)
            set_register(arena, self.axes[axis], length)
            size *= length
        arena.version += region.size != size
        region.data, region.size = array.data, size
        return 0

    cdef cnp.ndarray make_output(self, Arena arena, object given):
        """The array for this output at the present sizes: `given` if that fits, or a new one."""
        cdef Py_ssize_t shape[MAX_RANK]
        cdef double size = self.dtype.itemsize
        cdef bint fits = given is not None and self.is_ready(given) and cnp.PyArray_ISWRITEABLE(given)
        cdef int axis
        for axis in range(self.rank):
            shape[axis] = arena.registers[self.axes[axis]]
            size *= shape[axis]
            fits = fits and (<cnp.ndarray>given).shape[axis] == shape[axis]
        if given is not None:
            return given if fits else arguments.check_out(self.port, given, [shape[axis] for axis in range(self.rank)])
        if size > arena.max_memory - arena.allocated:
            raise RunError(f"output {self.name!r} needs {size:.0f} bytes, over the memory limit of {arena.max_memory}")
        try:
            return make_array(self.dtype, self.rank, shape, NULL, NULL, 0)
        except (MemoryError, ValueError) as error:
            raise RunError(f"output {self.name!r} could not be allocated: {error}") from None


cdef class Executor:
    """The part of a model that every call goes through."""

    cdef readonly object program
    cdef readonly int threads
    cdef Py_ssize_t max_memory, required_count
    cdef list input_bindings, output_bindings, idle
    cdef dict output_positions
    cdef bint needs_host

    def __init__(self, program, int threads, max_memory=None):
        self.program, self.threads = program, threads
        self.max_memory = PY_SSIZE_T_MAX if max_memory is None else max_memory
        self.idle = [Arena(program, threads, self.max_memory)]
        self.input_bindings = [Binding(port) for port in program.inputs]
        self.output_bindings = [Binding(port) for port in program.outputs]
        self.output_positions = {port.name: index for index, port in enumerate(program.outputs)}
        self.required_count = sum([port.default < 0 for port in program.inputs])
        self.needs_host = "host" in program.kernels or any(
            [binding.holds_handles for binding in self.input_bindings + self.output_bindings])

    def run(self, feed, outputs=None, out=None, timeout=None):
        """Runs on a dict of inputs by name, and returns a dict of outputs by name.

        `outputs` names the outputs to return, `out` maps output names to arrays to write into, and `timeout` is in
        seconds.
        """
        cdef list results = self.execute(self.inputs_of(feed), out, timeout, NULL)
        cdef Py_ssize_t index
        if outputs is None:
            return {(<Binding>self.output_bindings[index]).name: results[index] for index in range(len(results))}
        arguments.check_output_names(self.program, outputs)
        return {name: results[self.output_positions[name]] for name in outputs}

    def __call__(self, /, *positional, **named):
        """Runs on inputs by position or by name, and returns one array, or a tuple for several outputs."""
        cdef list results
        if named or len(positional) != len(self.input_bindings) or len(positional) != self.required_count:
            results = self.execute(self.inputs_of(arguments.name_inputs(self.program, positional, named)), None, None,
                                   NULL)
        else:
            results = self.execute(list(positional), None, None, NULL)
        return results[0] if len(results) == 1 else tuple(results)

    def trim(self):
        """Gives scratch memory back. Calls that are under way keep theirs."""
        self.idle = []

    @property
    def scratch_bytes(self):
        """How much scratch memory the model holds between calls."""
        return sum([arena.allocated for arena in self.idle])

    def measure(self, feed):
        """Runs once, and returns each instruction's nanoseconds, floating-point operations and bytes moved."""
        cdef cnp.ndarray timings = np.zeros(len(self.program.sources), np.int64)
        self.execute(self.inputs_of(feed), None, None, <int64_t*>timings.data)
        cdef Arena arena = self.take_arena()
        self.idle.append(arena)
        return [(int(timings[index]), arena.instructions[index].call.flops, arena.instructions[index].call.traffic)
                for index in range(len(timings))]

    cdef Arena take_arena(self):
        return self.idle.pop() if self.idle else Arena(self.program, self.threads, self.max_memory)

    cdef list inputs_of(self, object feed):
        cdef list values = []
        cdef Binding binding
        cdef PyObject* found
        if type(feed) is dict and len(<dict>feed) == len(self.input_bindings):
            for binding in self.input_bindings:
                found = PyDict_GetItem(feed, binding.name)
                if found == NULL:
                    break
                values.append(<object>found)
            else:
                return values
        return arguments.order_inputs(self.program, feed)

    cdef list execute(self, list values, object out, object timeout, int64_t* timings):
        cdef Arena arena = self.take_arena()
        try:
            return self.execute_on(arena, values, out, 0 if timeout is None else now() + arguments.nanoseconds(timeout),
                                   timings)
        finally:
            if len(self.idle) < IDLE_ARENAS:
                self.idle.append(arena)

    cdef list execute_on(self, Arena arena, list values, object out, int64_t deadline, int64_t* timings):
        cdef object host = Host(self.program) if self.needs_host else None
        cdef list results = []
        cdef Binding binding
        cdef cnp.ndarray array
        cdef Region* region
        cdef Failure failure
        cdef Py_ssize_t index
        if out is not None:
            arguments.separate(self.program, values, out)
        for index in range(len(values)):
            binding = <Binding>self.input_bindings[index]
            if not binding.is_ready(values[index]):
                values[index] = arguments.convert(binding.port, values[index], host)
            binding.attach_input(arena, <cnp.ndarray>values[index])
        if arena.instructions[0].version != arena.version:
            failure = arena.bind(0)
            if failure != NULL:
                raise_failure(arena, failure, InputError if arena.failed else RunError)
        for binding in self.output_bindings:
            array = None
            if not binding.late:
                array = binding.make_output(arena, None if out is None else out.get(binding.name))
                region = &arena.regions[binding.region]
                if cnp.PyArray_NBYTES(array) < region.size:
                    raise ModelError(f"the op list is damaged: it overruns output {binding.name!r}")
                region.data = array.data
            results.append(array)
        interpret(arena, host, deadline, timings)
        for index in range(len(results)):
            binding = <Binding>self.output_bindings[index]
            if binding.late:
                array = binding.make_output(arena, None if out is None else out.get(binding.name))
                region = &arena.regions[binding.region]
                if cnp.PyArray_NBYTES(array) > region.capacity:
                    raise ModelError(f"the op list is damaged: it does not fill output {binding.name!r}")
                memcpy(array.data, region.data, cnp.PyArray_NBYTES(array))
                results[index] = host.open(binding.port.element, array) if binding.holds_handles else array
        return results
