"""The flat op list, which the compiler writes and the runtime runs.

Every number that an instruction needs (offset, size, stride, parameter) is named by a *register*. Registers start as
`Program.registers` gives them; the inputs' shapes set some, and `Program.steps` computes the rest. Memory is a set of
numbered *regions*: the constants first, then inputs, outputs and scratch. A scratch region is either reserved for the
whole run, or is on the heap: it has a *chunk* of one shared range, from an `allocate` to a `free`.

An instruction is a run of numbers: its kernel, its counts of inputs, outputs and parameters, its operands, and each
parameter's register (a float is the bits of a float64). An operand is a strided view: its element type, region, offset
in bytes, rank, sizes, and strides in elements. The offset, sizes and strides are registers.

A kernel is named `family.kernel`. These names belong to the interpreter:

    bind        first step, last step: starts a stretch, up to the next. If any size has changed since it was last here,
                runs those steps and prepares the stretch. The first has (region, bytes) pairs too, which it reserves.
    require     condition, message, details...: fails at bind when the condition is zero. With an empty message it is
                a guard: the model is then compiled for the sizes that it has met.
    read_sizes  one register per element of its int64 input: sets them from data.
    set_sizes   (register, value) pairs.
    jump        target. With a bool input, jumps only when that is false.
    loop        target. Inputs: limit, condition. Output: counter. Counts up, and jumps when the loop is over.
    allocate    bytes. Gives its output's region a chunk; one with that much keeps its contents. With an input, and
                a condition after `bytes` that holds, the output's region borrows the input's chunk instead.
    free        takes back the chunks of its inputs' regions.
    move        bytes. Gives that much of the chunk that its input's region has to its output's region.
    append      Inputs: item, index. Puts a dense item at that index of its output's region, whose chunk grows to fit.
    host        index into `Program.host_calls`: calls Python.
"""

import functools
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.tensor_types import BFLOAT16, OBJECT, STRING, element_names, max_rank

ELEMENT_NAMES: tuple[str, ...] = element_names()
MAX_RANK: int = max_rank
ANY_RANK = ("...",)  # the shape of a port whose rank is not known
MAX_AXIS = 2**31 - 1


@functools.cache
def dtype_of(element: int) -> np.dtype:
    if element in (OBJECT, STRING):
        return np.dtype(object)
    if element >= BFLOAT16:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, ELEMENT_NAMES[element]))
    return np.dtype(ELEMENT_NAMES[element])


def describe_tensor(element: int, shape: Any) -> str:
    return f"{ELEMENT_NAMES[element]}[{', '.join('?' if size is None else str(size) for size in shape)}]"


def describe_container(container: Any) -> str:
    """The type of an object as text. runtime/containers.py gives its form as data."""
    kind, *parts = container
    if kind == "map":
        return f"map({ELEMENT_NAMES[parts[0]]}, {describe_container(parts[1])})"
    if kind in ("sequence", "optional"):
        return f"{kind}({describe_container(parts[0])})"
    if kind == "nothing" or parts[1] is None:
        return f"{ELEMENT_NAMES[parts[0]]}[...]"
    return describe_tensor(*parts)


def storage_dtype(element: int) -> np.dtype:
    return np.dtype(np.int64) if element in (OBJECT, STRING) else dtype_of(element)


if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        """`NamedTuple`, without the source that it compiles for each class: that was a tenth of start-up."""

        def __init_subclass__(cls):
            cls._fields = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values, **named):
            rest, given = cls._fields[len(values) :], cls._field_defaults | named
            if len(values) > len(cls._fields) or not named.keys() <= set(rest) <= given.keys():
                raise TypeError(f"a {cls.__name__} has the fields {', '.join(cls._fields)}")
            return tuple.__new__(cls, [*values, *map(given.get, rest)])

        def __getnewargs__(self):
            return tuple(self)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            return type(self)(**self._asdict() | changes)


class Port(Record):
    """An input or output of a model."""

    name: str
    element: int
    shape: tuple[int | str, ...]  # sizes, and formulas as text
    region: int
    axes: tuple[int, ...]  # the register of each size
    default: int = -1  # for an optional input, the constant that stands in for it
    late: bool = False  # for an output: the run decides its size, so it is copied out of scratch at the end
    container: Any = None  # for an object, its type as plain data
    # For an output that is an input with more appended: that input, the axis, and the register of its capacity.
    extends: tuple[int, int, int] | None = None

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.element)

    def __repr__(self) -> str:
        if self.container:
            return f"{self.name!r}: {describe_container(self.container)}"
        return f"{self.name!r}: {ELEMENT_NAMES[self.element]}[{', '.join(map(str, self.shape))}]"


class CacheRules(Record):
    """What a decoder's graph says about its cache."""

    pads_at_end: bool = False  # whether attention only counts the mask, and so takes a row's tokens to come first
    windows: Any = ()  # for each input that is a sliding cache, by name, how many tokens it must hold
    positions: int | None = None  # how many the rotary tables have
    switch: int | None = None  # a text longer than this has all its positions rotated by other tables


class Program(Record):
    inputs: list[Port]
    outputs: list[Port]
    kernels: list[str]
    code: np.ndarray  # int64: the numbers of every instruction
    registers: np.ndarray  # int64
    steps: np.ndarray  # int64 rows of (operation, target, three sources)
    constants: list[np.ndarray]  # contiguous
    region_count: int
    strings: list[str]  # what the handles in constants stand for
    messages: list[str]  # of `require`
    host_calls: list[tuple[str, dict[str, Any]]]  # registered name, and keyword arguments as plain data
    sources: list[str]  # per instruction, the nodes it came from
    listing: list[str]  # per instruction, its line in `explain`
    metadata: dict[str, str]
    frozen: Any = ()  # names of optional inputs that were compiled as constants
    # With several outputs, rows of (user, used). They number the instructions, then the outputs, then what every run
    # needs, and then things that instructions share. A call runs only what its outputs and every run lead to.
    needs: Any = None
    # The op list depends on neither of these:
    declared: Any = None  # what the source says of itself: its "properties", its ports' "shapes", and its "cache"
    flows: Any = None  # int64 rows of (writer, reader), numbering the inputs, then the instructions, then the outputs

    @property
    def cache_rules(self) -> CacheRules:
        return CacheRules(**(self.declared or {}).get("cache", {}))

    @property
    def is_outline(self) -> bool:
        """Whether it has only ports, because nothing can be compiled before a run shows some rank or size."""
        return not self.sources
