"""The .bbrt file, which docs/format.md describes. Every start-up waits for this module, so it imports little."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np

from bbrt._manifest import FINGERPRINT
from bbrt.errors import Error, InputError, ModelError
from bbrt.kernels.base.checksum import crc32
from bbrt.program import ELEMENT_NAMES, OBJECT, Port, Program
from bbrt.runtime.encoding import decode, encode
from bbrt.runtime.mapping import ALIGNMENT, aligned_bytes, passing_through

MAGIC = b"\x89BBRT\r\n\x1a"
VERSION = 1

# Magic, front checksum, back checksum, version, counts of constants and originals, fingerprint, and where the program,
# the graph and the file end. The front checksum covers what follows it, up to the program's end; the back, the rest.
HEADER = struct.Struct("<8sIIIII12sQQQ")
_FRONT_START = 12

Buffer = bytes | np.ndarray


class Seal:
    """The part of a file that holds its weights and graph, and the checksum that it came with."""

    def __init__(self, constants: np.ndarray, originals: np.ndarray, expected: int, name: str) -> None:
        self._constants, self._originals, self._expected, self._name = constants, originals, expected, name

    def verify(self, keep_mapped: bool = True) -> None:
        """`keep_mapped` leaves the constants' pages in this process, where the first run will want them."""
        value = checksum([self._constants] if keep_mapped else passing_through(self._constants))
        if checksum(passing_through(self._originals), value) != self._expected:
            raise ModelError(f"{self._name} is damaged: the checksum of its weights and graph is wrong")


class SavedGraph:
    """What a program was compiled from. Running never touches it, and only the compiler can read it."""

    def __init__(
        self, description: Buffer = b"", originals: Sequence[np.ndarray] = (), seal: Seal | None = None
    ) -> None:
        self.description = bytes_of(description)
        self.originals = list(originals)  # the tensors that cannot be rebuilt from the program's constants
        self.seal = seal  # of the file that these and the constants lie in


def bytes_of(data: Buffer) -> np.ndarray:
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.reshape(-1).view(np.uint8)


def is_bbrt(data: np.ndarray) -> bool:
    return data[:5].tobytes() == MAGIC[:5]  # the rest shows whether line endings were converted


def streamed(pieces: Iterable[Buffer]) -> Iterator[np.ndarray]:
    """The same bytes, for reading once: what comes from a mapped file does not pile up in this process."""
    for piece in pieces:
        yield from passing_through(bytes_of(piece))


def checksum(pieces: Iterable[Buffer], value: int = 0) -> int:
    """CRC-32, continued from `value`."""
    for piece in pieces:
        value = crc32(bytes_of(piece), value)
    return value


def serialize(program: Program, graph: SavedGraph) -> list[Buffer]:
    """The file, in pieces that refer to the weights where they are."""
    if graph.seal:
        graph.seal.verify()  # or damage since the load would get a new checksum
    fields = encode({name: value for name, value in program._asdict().items() if name != "constants"})
    blocks = [bytes_of(array) for array in (*program.constants, *graph.originals)]
    program_end = HEADER.size + 16 * len(blocks) + len(fields)
    end = graph_end = program_end + len(graph.description)
    extents: list[int] = []
    back: list[Buffer] = [graph.description]
    for block in blocks:
        padding = -end % ALIGNMENT
        back += [bytes(padding), block]
        extents += [end + padding, len(block)]
        end += padding + len(block)
    counts = len(program.constants), len(graph.originals)
    header = HEADER.pack(MAGIC, 0, checksum(streamed(back)), VERSION, *counts, FINGERPRINT, program_end, graph_end, end)
    front = [header[_FRONT_START:], np.array(extents, "<u8").tobytes(), fields]
    return [MAGIC, struct.pack("<I", checksum(front)), *front, *back]


def join(pieces: Sequence[Buffer]) -> np.ndarray:
    arrays = [bytes_of(piece) for piece in pieces]
    return np.concatenate(arrays, out=aligned_bytes(sum(map(len, arrays))))


def write(path: str, pieces: Iterable[Buffer]) -> None:
    """Writes under another name and renames, so that there is a whole file at every moment."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("it is not a regular file")
    temporary = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), "wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            file.writelines(bytes_of(piece).data for piece in pieces)
            file.flush()
            os.fsync(file.fileno())  # or a crash could leave the new name without its contents
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def save(path: Any, pieces: Iterable[Buffer]) -> None:
    """`write`, for a path that a user gave."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path to save to, found {type(path).__name__}")
    try:
        write(os.fsdecode(path), pieces)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {os.fsdecode(path)!r}: {getattr(error, 'strerror', None) or error}") from error


def _all_are(kind: Any, values: Iterable[Any]) -> bool:
    return all(map(isinstance, values, repeat(kind)))


def _is_container(container: Any) -> bool:
    match container:
        case ["sequence" | "optional", inner]:
            return _is_container(inner)
        case ["map", int(element), inner]:
            return 0 < element < len(ELEMENT_NAMES) and _is_container(inner)
        case ["tensor", int(element), list() | tuple() | None]:
            return 0 < element < len(ELEMENT_NAMES)
    return False


def _is_well_typed(program: Program) -> bool:
    """The arena checks what the numbers mean."""
    ports, arrays = program.inputs + program.outputs, (program.code, program.registers, program.steps)
    texts = program.kernels, program.strings, program.messages, program.sources, program.listing, program.frozen
    return (
        _all_are(np.ndarray, arrays)
        and all(array.dtype == np.int64 for array in arrays)
        and all(isinstance(items, list | tuple) and _all_are(str, items) for items in texts)
        and (program.needs is None or (isinstance(program.needs, np.ndarray) and program.needs.shape[1:] == (2,)))
        and len(program.sources) == len(program.listing)
        and isinstance(program.region_count, int)
        and isinstance(program.metadata, dict)
        and all(isinstance(name, str) and isinstance(keywords, dict) for name, keywords in program.host_calls)
        and _all_are(str, (port.name for port in ports))
        and all(_all_are(int, (port.element, port.region, port.default, port.late, *port.axes)) for port in ports)
        and all(_is_container(port.container) for port in program.inputs if port.element == OBJECT)
    )


class File:
    """A verified .bbrt, whose weights are used in place. `name` is for messages."""

    def __init__(self, data: np.ndarray, name: str, keep_mapped: bool = True) -> None:
        self.name = name
        if not is_bbrt(data):
            raise ModelError(f"{name} is not a .bbrt file")
        if len(data) < HEADER.size:
            raise ModelError(f"{name} is truncated: it has {len(data)} bytes")
        header = HEADER.unpack_from(data.data)
        magic, front, back, version, constants, originals, fingerprint = header[:7]
        program_end, graph_end, size = header[7:]
        program_start = HEADER.size + 16 * (constants + originals)
        if magic != MAGIC:
            raise self.damaged("its first bytes are wrong; was it copied as text?")
        if version != VERSION:
            raise ModelError(f"{name} is in format {version}, and this bbrt reads format {VERSION}; upgrade bbrt")
        if len(data) < size:
            raise ModelError(f"{name} is truncated: it has {len(data):,} of its {size:,} bytes")
        if not program_start <= program_end <= graph_end <= size == len(data):
            raise self.damaged("its header does not match its length")
        if checksum([data[_FRONT_START:program_end]]) != front:
            raise self.damaged("the checksum of its header and op list is wrong")
        if data.__array_interface__["data"][0] % ALIGNMENT:
            data = join([data])
        blocks, constants_end = [], graph_end
        for start, length in data[HEADER.size : program_start].view("<u8").reshape(-1, 2).tolist():
            if start % ALIGNMENT or not graph_end <= start <= size - length:
                raise self.damaged("a tensor lies outside it")
            blocks.append(data[start : start + length])
            if len(blocks) == constants:
                constants_end = start + length
        seal = Seal(data[program_end:constants_end], data[constants_end:], back, name)
        seal.verify(keep_mapped)
        self.data = data
        self.is_current = fingerprint == FINGERPRINT  # otherwise its op list is for other kernels
        self.constants = blocks[:constants]
        self.graph = SavedGraph(data[program_end:graph_end], blocks[constants:], seal)
        self._fields = data[program_start:program_end]

    def damaged(self, cause: object) -> ModelError:
        return ModelError(f"{self.name} is damaged: {cause}")

    def program(self) -> Program:
        try:
            program = Program(constants=self.constants, **decode(self._fields))
            inputs, outputs = ([Port(*port) for port in ports] for ports in (program.inputs, program.outputs))
            program = program._replace(inputs=inputs, outputs=outputs)
            if not _is_well_typed(program):
                raise TypeError("a field of its op list has the wrong type")
        except (ValueError, TypeError, LookupError) as error:
            raise self.damaged(error) from None
        return program
