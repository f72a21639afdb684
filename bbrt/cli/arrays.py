"""Arrays for the command line: read from files, written to them, or made up."""

from __future__ import annotations

import os
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bbrt.errors import Error, InputError
from bbrt.program import BFLOAT16, ELEMENT_NAMES, OBJECT, STRING, Port

# An array's name is a file's name inside the .npz. Whoever unzips that must not find a path there; NUL would end it.
ESCAPES = {ord(character): f"%{ord(character):02X}" for character in "%/\\\0"}


def _name_and_path(argument: str, names: Collection[str]) -> tuple[str, str]:
    """A name and a path may both hold "=", so the model's inputs and the files that exist decide where to split."""
    splits = [(name, argument[len(name) + 1 :]) for name in names if argument.startswith(f"{name}=")]
    splits.append(("", argument))
    if "=" in argument:  # a misspelt name, for the model to refuse
        name, _, path = argument.partition("=")
        splits.append((name, path))
    return next((split for split in splits if os.path.exists(split[1])), splits[0])


def read_inputs(arguments: Sequence[str], ports: Sequence[Port]) -> dict[str, np.ndarray]:
    """Each argument is NAME=FILE.npy, an .npz of named inputs, or an .npy for the first required input without one."""
    feed: dict[str, np.ndarray] = {}
    unnamed, names = [], [port.name for port in ports]
    for argument in arguments:
        name, path = _name_and_path(argument, names)
        contents = _read(path)
        if not isinstance(contents, dict):
            if not name:
                unnamed.append(contents)
                continue
            contents = {name: contents}
        elif name:
            raise InputError(f"{path!r} names its own arrays; give it without {name}=")
        else:
            escaped = {each.translate(ESCAPES): each for each in names}
            contents = {escaped.get(key, key): array for key, array in contents.items()}
        if twice := feed.keys() & contents.keys():
            raise InputError(f"input {min(twice)!r} was given twice")
        feed |= contents
    left = [port.name for port in ports if port.default < 0 and port.name not in feed]
    if len(unnamed) > len(left):
        raise InputError(f"{len(feed) + len(unnamed)} inputs were given, but the model takes {len(feed) + len(left)}")
    return feed | dict(zip(left, unnamed))


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path!r} is not a whole .npy or .npz file of numbers or text") from None


def write_outputs(path: str, results: Mapping[str, Any]) -> None:
    """An .npy for a lone output, or else an .npz. `np.savez` would mistake an output named "file" for its argument."""
    arrays = [pair for name, value in results.items() for pair in _flatten(name, value).items()]
    if path.endswith(".npy"):
        if len(arrays) != 1:
            raise Error(f"an .npy file holds one array, and there are {len(arrays)}; name an .npz file")
        np.save(path, arrays[0][1])
        return
    if twice := [name for name, count in Counter(name for name, _ in arrays).items() if count > 1]:
        raise Error(f"an output and an item of another would both be stored as {twice[0]!r}")
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name.translate(ESCAPES)}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _flatten(name: str, value: Any) -> dict[str, np.ndarray]:
    """Arrays that load without pickle: text for strings, float32 for narrow types, and an entry for each item."""
    if value is None:
        return {}
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: array for key, item in items for path, array in _flatten(f"{name}.{key}", item).items()}
    array = np.asarray(value)
    if array.dtype.name in ELEMENT_NAMES[BFLOAT16:]:
        return {name: array.astype(np.float32)}
    return {name: array.astype(str) if array.dtype == object else array}


def generate(port: Port, shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Floats are normal. Integers and bools are 1, which makes a valid token, mask, index or length."""
    if port.element == OBJECT:
        raise InputError(f"input {port.name!r} is not a tensor, so it cannot be generated")
    try:
        if "float" in port.dtype.name:
            return np.asarray(random.standard_normal(shape, np.float32), port.dtype)
        return np.full(shape, "text" if port.element == STRING else 1, port.dtype)
    except (ValueError, MemoryError) as error:
        raise InputError(f"input {port.name!r} cannot be generated with shape {list(shape)}: {error}") from None
