"""A call: arrays in, the op list run on an arena, arrays out. Usual inputs never leave NumPy's C API."""
cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport INT64_MAX, int64_t, uint8_t
from libc.string cimport memcpy
from posix.mman cimport munmap

from bbrt.kernels.base.kernel cimport MAX_RANK, OBJECT, STRING, Failure
from bbrt.runtime.allocation cimport detach, is_worth_detaching
from bbrt.runtime.arena cimport Arena, Region, set_register
from bbrt.runtime.arrays cimport make_array
from bbrt.runtime.interpreter cimport Tally, interpret, raise_failure
from bbrt.runtime.mapping cimport Pages, pages_of
from bbrt.runtime.pool cimport now

import numpy as np

from bbrt.errors import GuardFailed, InputError, ModelError, RunError
from bbrt.program import MAX_AXIS, storage_dtype

cnp.import_array()


cdef enum:
    IDLE_ARENAS = 2
    MAX_SELECTIONS = 64  # that are remembered: callers have a few, but could make up any number

cdef Py_ssize_t LONGEST_AXIS = MAX_AXIS
cdef int64_t NEVER = INT64_MAX
cdef object arguments_module = None


cdef object arguments():
    """Imported on first need, like `host`: most runs need neither, and start-up would wait for both."""
    global arguments_module
    if arguments_module is None:
        from bbrt.runtime import arguments as arguments_module
    return arguments_module


@cython.final
cdef class Deadline:
    """A time limit, in seconds from now, that another thread can cut short. Pass it as a run's `timeout`."""

    cdef int64_t time

    def __init__(self, seconds=None):
        self.time = NEVER if seconds is None else now() + arguments().nanoseconds(seconds)

    def cancel(self):
        self.time = 0

    @property
    def is_cancelled(self):
        return self.time == 0

    @property
    def has_passed(self):
        return self.time < now()


@cython.final
cdef class Growing:
    """A stream's array with room to spare on one axis. Given as an input, it comes back, longer, as the output."""

    cdef cnp.ndarray buffer
    cdef int axis
    cdef readonly Py_ssize_t length

    def __init__(self, cnp.ndarray buffer not None, int axis, Py_ssize_t length):
        self.buffer, self.axis, self.length = buffer, axis, length

    def __reduce__(self):
        return Growing, (self.view().copy(), self.axis, self.length)

    def view(self):
        return self.buffer[(slice(None),) * self.axis + (slice(self.length),)]

    def truncated(self, Py_ssize_t length):
        return Growing(self.buffer, self.axis, min(length, self.length))

    cdef Growing moved(self, Py_ssize_t needed):
        """A copy with half as much room again as is needed, so that moving costs a constant per element."""
        shape = list((<object>self.buffer).shape)
        shape[self.axis] = min(needed + needed // 2 + 16, max(needed, LONGEST_AXIS))
        try:
            larger = Growing(np.empty(shape, self.buffer.dtype), self.axis, self.length)
        except (MemoryError, ValueError) as error:
            raise RunError(f"a stream's state could not be allocated: {error}") from None
        larger.view()[...] = self.view()
        return larger


@cython.final
cdef class DetachedPages:
    """Memory that was an arena's, and is now an output's."""

    cdef char* data
    cdef Py_ssize_t size

    def __dealloc__(self):
        if self.size:
            munmap(self.data, self.size)


cdef bint overlap(cnp.ndarray a, cnp.ndarray b):
    """For contiguous arrays."""
    return max(a.data, b.data) < min(a.data + cnp.PyArray_NBYTES(a), b.data + cnp.PyArray_NBYTES(b))


cdef bint coincide(cnp.ndarray a, cnp.ndarray b):
    return a.data == b.data and cnp.PyArray_SAMESHAPE(a, b)


cdef bint has_plain_bools(cnp.ndarray array) noexcept:
    """For a contiguous array; bools.py says why. The loop has no exit, so that it vectorises."""
    cdef const uint8_t* stored = <const uint8_t*>array.data
    cdef uint8_t bits = 0
    cdef Py_ssize_t index
    for index in range(cnp.PyArray_SIZE(array)):
        bits |= stored[index]
    return bits <= 1


@cython.final
cdef class Binding:
    """A port, in the form that a call needs."""

    cdef object port
    cdef object default  # for an optional input
    cdef str name
    cdef cnp.dtype dtype
    cdef bint holds_handles
    cdef bint late
    cdef int rank
    cdef Py_ssize_t region
    cdef Py_ssize_t flag  # for an output, its place in a selection
    cdef Py_ssize_t extended  # for an output, the input that it is a longer form of, or -1
    cdef Py_ssize_t capacity  # for such an input, the register of the room along `axis`, or -1
    cdef int axis
    cdef Py_ssize_t axes[MAX_RANK]
    cdef Py_ssize_t fixed[MAX_RANK]  # -1 for an open axis

    def __cinit__(self, port):
        self.port, self.name, self.region, self.late = port, port.name, port.region, port.late
        self.rank, self.extended, self.capacity = len(port.axes), -1, -1
        self.dtype = storage_dtype(port.element)
        self.holds_handles = port.element in (OBJECT, STRING)
        for axis, size in enumerate(port.shape[:self.rank]):
            self.axes[axis], self.fixed[axis] = port.axes[axis], size if isinstance(size, int) else -1

    cdef bint is_ready(self, object value):
        if not cnp.PyArray_CheckExact(value) or self.holds_handles:
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        return (cnp.PyArray_ISCARRAY_RO(array) and array.ndim == self.rank
                and (array.descr is self.dtype or array.descr == self.dtype))  # an unpickled array has a copy

    cdef bint can_read(self, object value):
        return self.is_ready(value) and (self.dtype.type_num != cnp.NPY_BOOL or has_plain_bools(<cnp.ndarray>value))

    cdef bint can_grow(self, object value):
        return (type(value) is Growing and self.capacity >= 0 and (<Growing>value).axis == self.axis
                and self.is_ready((<Growing>value).buffer) and cnp.PyArray_ISWRITEABLE((<Growing>value).buffer))

    cdef int attach_input(self, Arena arena, object value) except -1:
        cdef bint grows = type(value) is Growing
        cdef cnp.ndarray array = (<Growing>value).buffer if grows else <cnp.ndarray>value
        cdef Region* region = &arena.regions[self.region]
        cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array), length
        cdef int axis
        for axis in range(self.rank):
            length = array.shape[axis]
            if length != self.fixed[axis] and self.fixed[axis] >= 0 or length > LONGEST_AXIS:
                raise arguments().wrong_shape(self.port, array)
            set_register(arena, self.axes[axis], (<Growing>value).length if grows and axis == self.axis else length)
            size *= length
        if self.capacity >= 0:
            set_register(arena, self.capacity, array.shape[self.axis] if grows else 0)
        arena.version += region.size != size
        region.data, region.size = array.data, size
        return 0

    cdef bint needs_array(self, Arena arena) except -1:
        """Whether this output is wanted, or something that is wanted is computed in its memory."""
        return (arena.selection is None or arena.selection[self.flag]
                or not self.late and arena.regions[self.region].is_used)

    cdef double output_bytes(self, Arena arena):
        cdef double size = self.dtype.itemsize
        cdef int axis
        for axis in range(self.rank):
            size *= max(0, arena.registers[self.axes[axis]])
        return size

    cdef cnp.ndarray make_output(self, Arena arena, object given):
        """The array for this output at the present sizes: `given` if that fits, or a new one."""
        cdef Py_ssize_t shape[MAX_RANK]
        cdef bint fits = given is not None and self.is_ready(given) and cnp.PyArray_ISWRITEABLE(given)
        cdef int axis
        for axis in range(self.rank):
            shape[axis] = arena.registers[self.axes[axis]]
            fits = fits and (<cnp.ndarray>given).shape[axis] == shape[axis]
        if fits:
            return given
        if given is not None:
            return arguments().check_out(self.port, given, [shape[axis] for axis in range(self.rank)])
        try:
            return make_array(self.dtype, self.rank, shape, NULL, NULL, 0)
        except (MemoryError, ValueError) as error:
            raise RunError(f"output {self.name!r} could not be allocated: {error}") from None

    cdef cnp.ndarray attach_output(self, Arena arena, cnp.ndarray array):
        if cnp.PyArray_NBYTES(array) < arena.regions[self.region].size:
            raise ModelError(f"the op list is damaged: it overruns output {self.name!r}")
        arena.regions[self.region].data = array.data
        return array

    cdef bint can_detach(self, Arena arena):
        cdef Region* region = &arena.regions[self.region]
        return not self.holds_handles and is_worth_detaching(arena, region, self.output_bytes(arena))

    cdef cnp.ndarray detached_output(self, Arena arena):
        """A large late output, in the pages where it was computed."""
        cdef Region* region = &arena.regions[self.region]
        cdef DetachedPages pages = DetachedPages()
        cdef Py_ssize_t shape[MAX_RANK]
        cdef int axis
        for axis in range(self.rank):
            shape[axis] = arena.registers[self.axes[axis]]
        cdef cnp.ndarray array = make_array(self.dtype, self.rank, shape, NULL, region.data, cnp.NPY_ARRAY_WRITEABLE)
        cnp.set_array_base(array, pages)
        pages.size = detach(arena, region, &pages.data)
        return array

    cdef object collect(self, Arena arena, object given, object host):
        """A late output, copied out of scratch memory."""
        cdef Region* region = &arena.regions[self.region]
        if self.output_bytes(arena) > region.capacity:
            raise ModelError(f"the op list is damaged: it does not fill output {self.name!r}")
        cdef cnp.ndarray array = self.make_output(arena, given)
        memcpy(array.data, region.data, cnp.PyArray_NBYTES(array))
        try:
            return host.output(self.port.element, array) if self.holds_handles else array
        except (LookupError, ValueError):
            raise ModelError(f"the op list is damaged: output {self.name!r} refers to no object") from None


cdef class Executor:
    """The part of a model that every call goes through."""

    cdef readonly object program
    cdef readonly int threads
    cdef Py_ssize_t max_memory, required_count
    cdef list input_bindings, output_bindings, idle
    cdef dict output_positions
    cdef dict selections  # by the names of the outputs; None if the program always computes them all
    cdef frozenset frozen
    cdef readonly object hosting  # None unless runs need Python objects
    cdef bint has_extensions, is_outline
    cdef Pages pages  # the mapped file that holds the weights, if one does
    cdef public object piecewise  # what runs the calls that the program cannot, once there has been one

    def __init__(self, program, int threads, max_memory=None):
        cdef Binding binding
        self.program, self.threads = program, threads
        self.pages = pages_of(program.constants[0]) if program.constants else None
        self.max_memory = PY_SSIZE_T_MAX if max_memory is None else max_memory
        try:
            self.is_outline = program.is_outline
            self.idle = [] if self.is_outline else [Arena(program, threads, self.max_memory)]
            self.input_bindings = [Binding(port) for port in program.inputs]
            self.output_bindings = [Binding(port) for port in program.outputs]
            for binding in self.input_bindings:
                if binding.port.default >= 0:
                    binding.default = arguments().default_of(program, binding.port)
            for flag, binding in enumerate(self.output_bindings, len(program.sources)):
                binding.flag = flag
                if binding.port.extends:
                    self.link(binding, binding.port.extends)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ModelError(f"the op list is damaged: {error}") from error
        self.output_positions = {port.name: index for index, port in enumerate(program.outputs)}
        self.selections = None if program.needs is None else {}
        self.required_count = sum([port.default < 0 for port in program.inputs])
        self.frozen = frozenset(program.frozen)
        if "host" in program.kernels or any([port.element in (OBJECT, STRING)
                                             for port in program.inputs + program.outputs]):
            from bbrt.runtime.host import Hosting
            self.hosting = Hosting(program)

    def run(self, feed, outputs=None, out=None, timeout=None):
        """Runs on a dict of inputs by name, and returns a dict of outputs by name.

        `outputs` names the outputs to compute, `out` maps output names to arrays to write into, and `timeout` is in
        seconds.
        """
        cdef Py_ssize_t index
        if self.frozen and hasattr(feed, "keys") and (fed := self.frozen.intersection(feed.keys())):
            return self._taking(fed).run(feed, outputs, out, timeout)
        if outputs is not None and not (type(outputs) is list and self.are_outputs(outputs)):
            outputs = arguments().check_output_names(self.program, outputs)
        if out is not None and not (type(out) is dict and self.are_outputs(out)):
            out = arguments().check_out_names(self.program, out)
        cdef bytes selection = None if outputs is None or self.selections is None else self.selection_of(outputs, out)
        cdef list results = self.execute(self.inputs_of(feed), out, timeout, NULL, selection)
        if outputs is None:
            return {(<Binding>self.output_bindings[index]).name: results[index] for index in range(len(results))}
        return {name: results[self.output_positions[name]] for name in outputs}

    def __call__(self, /, *positional, **named):
        """Runs on inputs by position or by name, and returns one array, or a tuple for several outputs."""
        cdef list results
        if named and (fed := self.frozen.intersection(named)):
            return self._taking(fed)(*positional, **named)
        if named or len(positional) != len(self.input_bindings) or len(positional) != self.required_count:
            results = self.execute(self.inputs_of(arguments().name_inputs(self.program, positional, named)), None, None,
                                   NULL)
        else:
            results = self.execute(list(positional), None, None, NULL)
        return results[0] if len(results) == 1 else tuple(results)

    def values_of(self, feed):
        """The value of every input, in the program's order."""
        return self.inputs_of(feed)

    def run_in_order(self, list values, deadline):
        """From every input, in the program's order, to every output."""
        return self.execute(list(values), None, deadline, NULL)

    def _run_piecewise(self, values, out, deadline, failed):
        """Runs a call that has `failed` a guard, or that the program is not asked to run. A model overrides it."""
        raise failed or ModelError("the op list is damaged: it is empty")

    def trim(self):
        self.idle = []

    @property
    def arena_bytes(self):
        return sum([arena.allocated for arena in self.idle])

    def measure(self, list values):
        """Runs once, and returns each instruction's nanoseconds, floating-point operations and bytes moved."""
        cdef cnp.ndarray tallies = np.zeros((len(self.program.sources), sizeof(Tally) // sizeof(double)))
        self.execute(list(values), None, None, <Tally*>tallies.data)
        return tallies.tolist()

    def rehearse(self, list values):
        """Runs once on this thread alone, and returns for each job the nanoseconds that each thread would work."""
        cdef Arena arena = self.take_arena()
        arena.rehearsed = jobs = []
        self.execute_on(arena, list(values), None, &NEVER, NULL, None)
        arena.rehearsed = None
        self.idle.append(arena)
        return jobs

    cdef bytes selection_of(self, object outputs, dict out):
        names = tuple(outputs) if out is None else (*outputs, *out)
        selection = self.selections.get(names, names)
        if selection is names:
            from bbrt.runtime.selection import select
            if len(self.selections) >= MAX_SELECTIONS:
                self.selections.clear()
            selection = self.selections[names] = select(self.program, set(names))
        return selection

    cdef int link(self, Binding output, object extends) except -1:
        cdef Binding source
        output.extended, output.axis, capacity = extends
        if not 0 <= output.extended < len(self.input_bindings) or not 0 <= capacity < self.program.registers.size:
            raise ValueError(f"output {output.name!r} extends no input")
        source = self.input_bindings[output.extended]
        if not 0 <= output.axis < output.rank == source.rank or output.late or source.capacity >= 0:
            raise ValueError(f"output {output.name!r} cannot extend input {source.name!r}")
        source.capacity, source.axis = capacity, output.axis
        self.has_extensions = True
        return 0

    cdef Arena take_arena(self):
        return self.idle.pop() if self.idle else Arena(self.program, self.threads, self.max_memory)

    cdef bint are_outputs(self, object names) except -1:
        for name in names:
            if type(name) is not str or name not in self.output_positions:
                return False
        return True

    cdef list inputs_of(self, object feed):
        """The value of every input, in the program's order."""
        cdef list values = []
        cdef Binding binding
        cdef PyObject* found
        cdef Py_ssize_t used = 0
        if type(feed) is not dict:
            feed = arguments().check_feed(self.program, feed)
        for binding in self.input_bindings:
            found = PyDict_GetItem(feed, binding.name)
            if found == NULL and binding.default is None:
                arguments().check_feed(self.program, feed)
            used += found != NULL
            values.append(binding.default if found == NULL else <object>found)
        if used != len(<dict>feed):
            arguments().check_feed(self.program, feed)
        return values

    cdef list execute(self, list values, dict out, object timeout, Tally* tallies, bytes selection=None):
        cdef Deadline deadline = timeout if timeout is None or type(timeout) is Deadline else Deadline(timeout)
        if self.is_outline or self.piecewise is not None and self.piecewise.takes(values):
            return self._run_piecewise(values, out, deadline, None)
        cdef Arena arena = self.take_arena()
        cdef bint is_fresh = arena.allocated == 0
        try:
            return self.execute_on(arena, values, out, &NEVER if deadline is None else &deadline.time, tallies,
                                   selection)
        except GuardFailed as failed:
            return self._run_piecewise(values, out, deadline, failed)
        except RunError:
            if is_fresh or not arena.exhausted:
                raise
        finally:
            if len(self.idle) < IDLE_ARENAS and not arena.exhausted:
                self.idle.append(arena)
        arena = None  # what other shapes left behind may be all that stood in the way
        self.idle = [Arena(self.program, self.threads, self.max_memory)]
        return self.execute(values, out, deadline, tallies, selection)

    cdef int separate(self, list values, dict out) except -1:
        """Copies the inputs that the arrays in `out` would overwrite before they are read.

        A cache may be its own output.
        """
        cdef Py_ssize_t index, extended
        cdef list targets = [  # `make_output` refuses the others
            (name, target) for name, target in out.items()
            if cnp.PyArray_Check(target) and cnp.PyArray_IS_C_CONTIGUOUS(target)]
        while targets:
            name, target = targets.pop()
            for other_name, other in targets:
                if overlap(target, other):
                    raise InputError(f"out[{other_name!r}] and out[{name!r}] overlap")
            extended = (<Binding>self.output_bindings[self.output_positions[name]]).extended
            for index in range(len(values)):
                if type(values[index]) is not Growing and overlap(target, values[index]):
                    if index != extended or not coincide(target, values[index]):
                        values[index] = values[index].copy()
        return 0

    cdef int admit_outputs(self, Arena arena, bint with_late) except -1:
        cdef Binding binding
        cdef Failure failure
        cdef double size = 0
        for binding in self.output_bindings:
            if (with_late or not binding.late) and binding.needs_array(arena):
                size += binding.output_bytes(arena)
        failure = arena.admit(size, &arena.instructions[0].call)
        if failure != NULL:
            arena.failed = 0
            raise_failure(arena, failure, RunError)
        return 0

    cdef int bind_inputs(self, Arena arena, list values) except -1:
        cdef Failure failure
        cdef Py_ssize_t index
        for index in range(len(values)):
            (<Binding>self.input_bindings[index]).attach_input(arena, values[index])
        if arena.instructions[0].version != arena.version:
            failure = arena.bind(0)
            if failure != NULL:
                raise_failure(arena, failure, InputError if arena.failed else RunError)
        return 0

    cdef bint make_room(self, Arena arena, list values) except -1:
        """Moves each growing input that its output would not fit in. True if there was one."""
        cdef Binding binding
        cdef Growing growing
        cdef bint moved = False
        for binding in self.output_bindings:
            if binding.extended >= 0 and type(values[binding.extended]) is Growing:
                growing, needed = <Growing>values[binding.extended], arena.registers[binding.axes[binding.axis]]
                if needed > growing.buffer.shape[growing.axis]:
                    values[binding.extended], moved = growing.moved(needed), True
        return moved

    cdef list execute_on(self, Arena arena, list values, dict out, const int64_t* deadline, Tally* tallies,
                         bytes selection):
        cdef object host = None
        cdef list results = []
        cdef Binding binding
        cdef cnp.ndarray array
        cdef Py_ssize_t index, detached = -1
        cdef bint is_limited = self.max_memory != PY_SSIZE_T_MAX
        cdef list given = values
        if selection is not arena.selection:
            arena.select(selection)
        if self.hosting is not None:
            host, values = self.hosting.start(), list(values)  # handles would mean nothing to a second attempt
        for index in range(len(values)):
            binding = <Binding>self.input_bindings[index]
            if not binding.can_read(values[index]) and not binding.can_grow(values[index]):
                values[index] = arguments().convert(binding.port, values[index], host, self.max_memory)
        if out is not None:
            self.separate(values, out)
            for index in range(len(values)):  # a second attempt needs the copies too
                if not (<Binding>self.input_bindings[index]).holds_handles:
                    given[index] = values[index]
        self.bind_inputs(arena, values)
        if self.has_extensions and self.make_room(arena, values):
            self.bind_inputs(arena, values)
        if is_limited:
            self.admit_outputs(arena, False)
        for binding in self.output_bindings:
            if binding.late or not binding.needs_array(arena):
                results.append(None)
            elif binding.extended >= 0 and type(values[binding.extended]) is Growing:
                array = binding.attach_output(arena, (<Growing>values[binding.extended]).buffer)
                results.append(Growing(array, binding.axis, arena.registers[binding.axes[binding.axis]]))
            else:
                array = binding.make_output(arena, None if out is None else out.get(binding.name))
                results.append(binding.attach_output(arena, array))
        interpret(arena, host, deadline, tallies)
        if self.pages is not None:
            self.pages.check()
        if is_limited:
            self.admit_outputs(arena, True)
        for index in range(len(results)):
            binding = <Binding>self.output_bindings[index]
            if binding.late and binding.needs_array(arena):
                given_array = None if out is None else out.get(binding.name)
                if detached < 0 and given_array is None and binding.can_detach(arena):
                    detached = index
                else:
                    results[index] = binding.collect(arena, given_array, host)
        if detached >= 0:  # last, since it ends every other chunk
            results[detached] = (<Binding>self.output_bindings[detached]).detached_output(arena)
        return results
