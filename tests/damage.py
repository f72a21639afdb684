"""Damages .bbrt files and makes their checksums valid again. As a script, fuzzes them for a while:

python tests/damage.py SECONDS [FIRST_SEED]

That runs ONNX's node tests as well as the models here. It is most telling on a build with AddressSanitizer.
"""

import random
import struct
import sys
import time
import warnings
import zlib
from contextlib import suppress

import numpy as np
from sketches import sketch

import bbrt
from bbrt.program import ELEMENT_NAMES, Program
from bbrt.runtime import file

EXTREMES = [-1, -(2**63), 2**63 - 1, 2**62, 2**32, 2**31, 2**31 - 1, -(2**31), 2**16, 1000]


def with_valid_checksums(data):
    data = bytearray(data)
    (program_end,) = struct.unpack_from("<Q", data, 40)
    struct.pack_into("<I", data, 12, zlib.crc32(data[program_end:]))
    struct.pack_into("<I", data, 8, zlib.crc32(data[12:program_end]))
    return bytes(data)


def contents_of(program, origin=None):
    return file.join(file.serialize(program, origin or file.Origin())).tobytes()


def change_bytes(data, generator, start=12, end=None):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        position = generator.randrange(start, end or len(data))
        data[position] = generator.choice([0, 1, 255, data[position] ^ 1, generator.randrange(256), *b"NTisltda"])
    return with_valid_checksums(data)


def change_numbers(program, generator):
    """Changes what the op list says while keeping it readable, so that the damage reaches `bind` and the kernels."""
    code, registers, steps = program.code.copy(), program.registers.copy(), program.steps.copy()
    constants = list(program.constants)
    for _ in range(generator.choice([1, 1, 2, 3])):
        array = generator.choice([code, code, code, registers, registers, steps.reshape(-1), None])
        if array is None and constants:  # some kernels take indices from their constants
            index = generator.randrange(len(constants))
            array = constants[index] = file.bytes_of(constants[index]).copy()
            array = array.view(np.int32) if array.size % 4 == 0 else array
        if array is not None and array.size:
            position = generator.randrange(array.size)
            old = int(array[position])
            values = [old + 1, old - 1, 2 * old, 0, generator.randrange(len(registers)), generator.choice(EXTREMES)]
            if array is code and generator.random() < 0.3:  # a new register, so that only this one use changes
                registers = np.append(registers, np.array(generator.choice([*range(-1, 20), *EXTREMES])))
                values = [len(registers) - 1]
            array[position] = np.array(generator.choice(values) % 2**64, np.uint64).astype(array.dtype)
    outputs = list(program.outputs)
    if outputs and generator.random() < 0.1:
        index, field = generator.randrange(len(outputs)), generator.choice(["element", "region", "late"])
        outputs[index] = outputs[index]._replace(**{field: generator.randrange(len(ELEMENT_NAMES)) // 3})
    return program._replace(code=code, registers=registers, steps=steps, constants=constants, outputs=outputs)


def survives(source, feed):
    """Whether a file or a program loads and runs twice. Anything but a bbrt.Error escapes."""
    with suppress(bbrt.Error), warnings.catch_warnings(action="ignore"):
        model = (bbrt.Model if isinstance(source, Program) else bbrt.load)(source, threads=1, max_memory=1 << 24)
        for _ in range(2):
            model.run(feed, timeout=0.02)
        return True
    return False


def examples():
    """Small models, with feeds, that between them use each instruction of the interpreter."""
    x, w = np.arange(24, dtype=np.float32).reshape(3, 8), np.ones((8, 40), np.float32)
    loop = """
        last, all = Loop(count, "", x)
        <body = body (int64 i, bool go, float[m,8] a) => (bool on, float[k,8] b, float[n,8] c) {
            on = Identity(go) b = Concat<axis=0>(a, x) c = Neg(x) }>"""
    branch = """
        p = Greater(count, zero)
        y = If(p) <then_branch = a () => (float[n,8] r) { r = Exp(x) },
                   else_branch = b () => (float[n,8] s) { s = Abs(x) }>"""
    bodies = ["p = MatMul(x, w) q = Tanh(p) y = Transpose(q)", "p = NonZero(x) y = Gather<axis=1>(w, p)", loop, branch]
    for body in bodies:
        proto = sketch("float[n,8] x, int64 count", body, {"w": w, "zero": np.int64(0)})
        yield proto, {"x": x, "count": np.array(3)}


def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            if "expanded" not in case.name:
                yield case.model, dict(zip((value.name for value in case.model.graph.input), case.data_sets[0][0]))


def main(seconds, first_seed=0):
    cases = []
    for proto, feed in (*examples(), *node_tests()):
        with suppress(bbrt.Error):
            program = bbrt.compile(proto).program
            # Not through a file, so that each constant is an allocation whose ends a sanitizer watches.
            cases.append((proto.graph.name, program._replace(constants=[*map(np.copy, program.constants)]), feed))
    deadline, seed, survived = time.monotonic() + seconds, first_seed, 0
    while time.monotonic() < deadline:
        name, program, feed = cases[seed % len(cases)]
        print(f"\r{seed} {name:80}", end="", flush=True)
        survived += survives(change_numbers(program, random.Random(seed)), feed)
        seed += 1
    print(f"\n{seed - first_seed} damaged files from {len(cases)} models; {survived} ran to their end")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
