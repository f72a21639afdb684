"""Checks and converts what a caller passes, whenever it is not already exactly what the model needs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bbrt.errors import InputError, RunError
from bbrt.program import ANY_RANK, MAX_AXIS, OBJECT, STRING, Port, Program, storage_dtype
from bbrt.runtime.bools import with_plain_bools
from bbrt.runtime.containers import admit
from bbrt.runtime.host import Host, Hosting

LONGEST_TIMEOUT = 1e9  # seconds; its nanoseconds still fit an int64


def _names(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names)) or "none"


def name_inputs(program: Program, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = [port.name for port in program.inputs if port.default < 0]
    if len(positional) > len(names):
        raise InputError(f"{len(positional)} inputs were given, but the model takes {len(names)}: {_names(names)}")
    feed = dict(zip(names, positional))
    if twice := feed.keys() & named.keys():
        raise InputError(f"input {_names(sorted(twice))} was given both by position and by name")
    return feed | named


def check_feed(program: Program, feed: Any) -> dict[str, Any]:
    """`feed` as a dict, if it has every required input and no unknown one."""
    if not isinstance(feed, Mapping):
        raise InputError(f"expected a dict of inputs by name, found {type(feed).__name__}")
    known = {port.name for port in program.inputs}
    required = [port.name for port in program.inputs if port.default < 0]
    problems = []
    if unknown := [name for name in feed if name not in known]:
        problems.append(f"unknown input {_names(unknown)}")
    if missing := [name for name in required if name not in feed]:
        problems.append(f"missing input {_names(missing)}")
    if problems:
        raise InputError(f"{'; '.join(problems)} (the model takes {_names(required)})")
    return {name: feed[name] for name in feed}


def default_of(program: Program, port: Port) -> np.ndarray:
    stored = program.constants[port.default].reshape(-1).view(storage_dtype(port.element))
    return (Host(Hosting(program)).open(STRING, stored) if port.element == STRING else stored).reshape(port.shape)  # type: ignore[arg-type]


def check_output_names(program: Program, names: Any) -> list[str]:
    known = [port.name for port in program.outputs]
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise InputError(f"expected a list of output names, found {names!r}")
    listed = list(names)
    if unknown := [name for name in listed if not isinstance(name, str) or name not in known]:
        raise InputError(f"unknown output {_names(unknown)} (the model gives {_names(known)})")
    return listed


def check_out_names(program: Program, out: Any) -> dict[str, Any]:
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict of arrays by output name, found {type(out).__name__}")
    return {name: out[name] for name in check_output_names(program, out)}


def nanoseconds(timeout: float) -> int:
    if not isinstance(timeout, int | float | np.integer | np.floating) or not timeout >= 0:
        raise InputError(f"timeout must be a number of seconds, not negative; found {timeout!r}")
    return int(float(min(timeout, LONGEST_TIMEOUT)) * 1e9)


def wrong_shape(port: Port, array: np.ndarray) -> InputError:
    if max(array.shape, default=0) > MAX_AXIS:
        return InputError(f"input {port.name!r} has shape {list(array.shape)}; an axis holds at most {MAX_AXIS}")
    return InputError(f"expected input {port!r}, found shape {list(array.shape)}")


def _kind(dtype: np.dtype) -> str:
    """ "f", "i" or "b" for any float, integer or bool type, those of ml_dtypes included."""
    if dtype.kind in "fiub":
        return dtype.kind.replace("u", "i")
    return "f" if "float" in dtype.name else "i" if "int" in dtype.name else dtype.kind


def as_array(port: Port, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except Exception as error:
        raise InputError(f"input {port.name!r} cannot be read as an array: {error}") from error


def _as_strings(port: Port, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=object)
    except ValueError as error:
        raise InputError(f"input {port.name!r} cannot be read as an array: {error}") from error
    for item in array.flat:
        if not isinstance(item, str):
            raise InputError(f"expected input {port!r}, found an element of type {type(item).__name__}")
    return array


def _as_numbers(port: Port, array: np.ndarray, by_value: bool) -> np.ndarray:
    dtype = port.dtype
    if array.dtype == dtype:
        return with_plain_bools(array)
    found, wanted = _kind(array.dtype), _kind(dtype)
    if found != wanted and not (by_value and found in "fib"):
        found_name = (
            f"an object of type {type(array.flat[0]).__name__}" if found == "O" and array.size else array.dtype.name
        )
        raise InputError(f"expected input {port!r}, found {found_name}; convert it first if that is intended")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if wanted in "ib" and not np.array_equal(converted, array):
            example = array[converted != array].flat[0]
            raise InputError(f"expected input {port!r}, found the value {example}, which that type cannot hold")
    return converted


def _is_by_value(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or type(value) in (bool, int, float)


def as_tensor(port: Port, value: Any) -> np.ndarray:
    if port.element == STRING:
        return _as_strings(port, value)
    return _as_numbers(port, as_array(port, value), _is_by_value(value))


def with_rank_of(port: Port, array: np.ndarray) -> np.ndarray:
    """A scalar may be given as any array of one element."""
    if not port.shape and array.size == 1:
        return array.reshape(())
    if array.ndim != len(port.shape) and port.shape != ANY_RANK:
        raise wrong_shape(port, array)
    return array


def as_object(port: Port, value: Any) -> Any:
    return admit(port.name, port.container, value, as_tensor)


def convert(port: Port, value: Any, host: Host | None, max_memory: int) -> np.ndarray:
    """A contiguous, aligned array of the port's type and rank."""
    if host and port.element == OBJECT:
        return host.input_handle(as_object(port, value))
    array = _as_strings(port, value) if port.element == STRING else as_array(port, value)
    if (size := array.size * port.dtype.itemsize) > max_memory and (
        array.dtype != port.dtype or not array.flags.c_contiguous
    ):
        raise RunError(f"converting input {port.name!r} needs {size} bytes of memory, over the limit of {max_memory}")
    try:
        if max(array.shape, default=0) > MAX_AXIS:
            raise wrong_shape(port, array)
        array = array if port.element == STRING else _as_numbers(port, array, _is_by_value(value))
        array = with_rank_of(port, array)
        return (
            host.handles(STRING, array) if host and port.element == STRING else np.require(array, None, ["C", "A", "E"])
        )
    except MemoryError as error:
        raise RunError(f"input {port.name!r} could not be converted: {error}") from None


def check_out(port: Port, array: Any, shape: list[int]) -> np.ndarray:
    """`array`, if an output of this shape can be written into it."""
    if not isinstance(array, np.ndarray):
        found = type(array).__name__
    elif array.dtype != port.dtype or list(array.shape) != shape or array.dtype == object:
        found = f"{array.dtype}{list(array.shape)}"
    elif not array.flags.carray:
        found = "an array that is read-only, unaligned or not contiguous"
    else:
        return array
    raise InputError(f"out[{port.name!r}] must be a contiguous, writable {port.dtype}{shape} array; found {found}")
