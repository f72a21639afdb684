"""The value that a traced function computes with. What NumPy's functions do to it is in `bbrt.tracing.numpy`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from bbrt.compiler.ir.graph import Value
from bbrt.discovery import import_all
from bbrt.tracing.errors import TraceError

_implementations: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[Any], Any]:
    """Registers what these NumPy functions, or the methods of `Traced` with these names, do to traced values."""

    def register(implementation: Any) -> Any:
        _implementations.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@functools.cache
def implementations() -> dict[Any, Callable[..., Any]]:
    import_all("bbrt.tracing.numpy")
    return _implementations


def dispatch(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    implementation = implementations().get(function)
    name = getattr(function, "__name__", function)
    if implementation is None:
        raise TraceError(f"NumPy's {name} cannot be traced; compose it from other functions or from bbrt.op")
    if "out" in keywords and keywords.pop("out") is not None:
        raise TraceError(f"{name} cannot write a traced value into an array: use `a = a + x` for `a += x` or out=")
    keywords.pop("device", None)  # NumPy has checked that it is the CPU
    try:
        return implementation(*arguments, **keywords)
    except TypeError:
        signature = inspect.signature(implementation)
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            supported = ", ".join(signature.parameters)
            raise TraceError(f"on traced values, {name} takes ({supported}): {error}") from None
        raise


def _method(function: Any) -> Any:
    return lambda self, *arguments, **keywords: dispatch(function, self, *arguments, **keywords)


def _operators(function: Any) -> tuple[Any, Any]:
    return _method(function), lambda self, other: dispatch(function, other, self)


def _packed(numbers: tuple[Any, ...]) -> Any:
    return numbers[0] if len(numbers) == 1 else numbers


class Owner(Protocol):
    """The scope that a value was recorded in."""

    is_open: bool

    @property
    def trace(self) -> object: ...


class Traced:
    """An array whose elements are not known until the model runs. It never changes, so `x += 1` makes a new one."""

    __slots__ = ("scope", "value", "weak")

    def __init__(self, value: Value, scope: Owner | None, weak: bool = False) -> None:
        self.value = value  # as the compiler lowered it
        self.scope = scope  # None for a constant
        self.weak = weak  # it stands for a Python number, which takes the type of the arrays beside it

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, and a traced integer for each open axis."""
        return tuple(dispatch(np.size, self, axis) for axis in range(self.ndim))

    def __repr__(self) -> str:
        return f"<traced {self.value}>"

    def __len__(self) -> int:
        if not self.ndim or not isinstance(length := self.value.shape[0], int):
            raise TraceError(f"{self!r} has no fixed length: use x.shape[0] for len, and bbrt.scan to loop over it")
        return length

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def _known(self, advice: str) -> np.ndarray:
        if self.value.constant is None:
            raise TraceError(f"the value of {self!r} is not known until the model runs: {advice}")
        return self.value.constant

    def __bool__(self) -> bool:
        return bool(self._known("use np.where or bbrt.cond for `if`, bbrt.while_loop for `while`, & | ~ for logic"))

    def __index__(self) -> int:
        return self._known("use bbrt.scan for a loop, and like=x to make an array of a traced size").__index__()

    def __int__(self) -> int:
        return int(self._known("use x.astype(int)"))

    def __float__(self) -> float:
        return float(self._known("use x.astype(float), and NumPy's functions for those of math"))

    def item(self) -> Any:
        return self._known("return it from the traced function").item()

    def tolist(self) -> Any:
        return self._known("return it from the traced function").tolist()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        advice = "use np.stack for np.array([x, y]), and bbrt.asarray for np.asarray or to index an array with it"
        return np.array(self._known(advice), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
        return dispatch(ufunc if method == "__call__" else f"{ufunc.__name__}.{method}", *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return dispatch(function, *arguments, **keywords)

    def __setitem__(self, index: Any, item: Any) -> None:
        raise TraceError("a traced value cannot be changed: use `x = x.at[index].set(item)`")

    def __getitem__(self, index: Any) -> Traced:
        return dispatch("getitem", self, index)

    def reshape(self, *shape: Any, **keywords: Any) -> Traced:
        return dispatch(np.reshape, self, _packed(shape), **keywords)

    def transpose(self, *axes: Any) -> Traced:
        return dispatch(np.transpose, self, _packed(axes) if axes else None)

    __hash__ = object.__hash__
    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __eq__, __ne__, __lt__, __le__ = map(_method, (np.equal, np.not_equal, np.less, np.less_equal))
    __gt__, __ge__ = map(_method, (np.greater, np.greater_equal))
    __neg__, __pos__, __abs__, __invert__ = map(_method, (np.negative, np.positive, np.absolute, np.invert))
    sum, prod, mean, var, std, max, min = map(_method, (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min))
    any, all, argmax, argmin, argsort = map(_method, (np.any, np.all, np.argmax, np.argmin, np.argsort))
    cumsum, cumprod, clip, round, dot = map(_method, (np.cumsum, np.cumprod, np.clip, np.round, np.dot))
    ravel, flatten, squeeze, swapaxes = map(_method, (np.ravel, np.ravel, np.squeeze, np.swapaxes))
    take, repeat, diagonal, trace, nonzero = map(_method, (np.take, np.repeat, np.diagonal, np.trace, np.nonzero))
    astype, copy = map(_method, (np.astype, np.copy))
    T, mT, size, at = (property(_method(each)) for each in (np.transpose, np.matrix_transpose, np.size, "at"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a traced value has no attribute {name!r}; try the NumPy function, or bbrt.op")
