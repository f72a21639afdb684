"""Damages models, keeping checksums valid. As a script, fuzzes ONNX's node tests and the models here:

python tests/damage.py ROUNDS [FIRST_SEED] [NAME_PATTERN]

docs/format.md says how to do that under AddressSanitizer.
"""

import faulthandler
import multiprocessing
import os
import pickle
import random
import re
import struct
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx_cases import pickled_cases
from sketches import sketch
from support import with_constants

import bbrt
from bbrt.program import ELEMENT_NAMES, Program
from bbrt.runtime import file

REFUSALS = bbrt.ModelError, bbrt.InputError, bbrt.RunError, bbrt.Timeout
HANG_SECONDS = 10
EXTREMES = [-1, -(2**63), 2**63 - 1, 2**62, 2**32, 2**31, 2**31 - 1, -(2**31), 2**16, 1000]


def with_valid_checksums(data):
    data = bytearray(data)
    (program_end,) = struct.unpack_from("<Q", data, 40)
    struct.pack_into("<I", data, 12, zlib.crc32(data[program_end:]))
    struct.pack_into("<I", data, 8, zlib.crc32(data[12:program_end]))
    return bytes(data)


def contents_of(program, graph=None):
    return file.join(file.serialize(program, graph or file.SavedGraph())).tobytes()


def change_bytes(data, generator, start=12, end=None):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        position = generator.randrange(start, end or len(data))
        data[position] = generator.choice([0, 1, 255, data[position] ^ 1, generator.randrange(256), *b"NTisltda"])
    return with_valid_checksums(data)


def change_onnx(data, generator):
    data, position = bytearray(data), generator.randrange(len(data))
    data[position] = generator.choice([data[position] ^ 1, generator.randrange(16), generator.randrange(256)])
    return data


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
    """Whether a file or a program loads and runs twice. Anything but a refusal escapes, bbrt's own faults included."""
    with suppress(*REFUSALS), warnings.catch_warnings(action="ignore"):
        model = (bbrt.Model if isinstance(source, Program) else bbrt.load)(source, threads=1, max_memory=1 << 24)
        for _ in range(2):
            model.run(feed, timeout=0.02)
        return True
    return False


def examples():
    """Small models, with feeds, that between them use each instruction of the interpreter and each convolution."""
    x, w = np.arange(24, dtype=np.float32).reshape(3, 8), np.ones((8, 3), np.float32)
    loop = """
        last, all = Loop(count, "", x)
        <body = body (int64 i, bool go, float[m,8] a) => (bool on, float[k,8] b, float[n,8] c) {
            on = Identity(go) b = Concat<axis=0>(a, x) c = Neg(x) }>"""
    branch = """
        p = Greater(count, zero)
        y = If(p) <then_branch = a () => (float[n,8] r) { r = Exp(x) },
                   else_branch = b () => (float[n,8] s) { s = Abs(x) }>"""
    filters = """
        m = Cast<to=9>(x) f = Reshape(m, flat) a = Compress(x, f) b = Cast<to=9>(a) c = Compress(a, b) d = Softmax(c)
        y = Loop(count, "", d) <body = body (int64 i, bool go, float[k] v) => (bool on, float[j] u) {
            on = Identity(go) t = Neg(a) u = Concat<axis=0>(t, v, c) }>"""
    bodies = ["p = MatMul(x, w) q = Tanh(p) y = Transpose(q)", "p = NonZero(x) y = Gather(w, p)", loop, branch, filters]
    for body in bodies:
        proto = sketch("float[n,8] x, int64 count", body, {"w": w, "zero": np.int64(0), "flat": np.int64([-1])})
        yield proto, {"x": x, "count": np.array(3)}
    layers = """
        a = Conv<pads=[1,1,1,1]>(x, whole) b = HardSwish(a) c = Conv<group=8>(b, grouped) d = Conv<group=32>(c, each)
        e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d) y = QuantizeLinear(e, scale)"""
    weights = {name: np.ones((32, size, 3, 3), np.float32) for name, size in dict(whole=32, grouped=4, each=1).items()}
    proto = sketch("float[n,32,h,w] x", layers, weights | {"scale": np.float32(2)})
    yield proto, {"x": np.ones((1, 32, 20, 20), np.float32)}


def node_tests():
    """Each also with all but its first input stored, because constants get other kernels."""
    (folder := Path(__file__).parents[1] / "build").mkdir(exist_ok=True)
    for name, pickled in pickled_cases(folder).items():
        if name.startswith("node-") and "expanded" not in name:
            case = pickle.loads(pickled)
            proto = onnx.load_from_string(case.model)
            feed = dict(zip((value.name for value in proto.graph.input), case.data_sets[0][0]))
            yield name, proto, feed
            first, *others = list(feed) or [None]
            if others and all(isinstance(feed[other], np.ndarray) for other in others):
                proto = with_constants(onnx.load_from_string(case.model), **{other: feed[other] for other in others})
                del proto.graph.input[1:]
                yield f"{name}-stored", proto, {first: feed[first]}


def fuzz(cases, seeds, position, seed):
    sys.unraisablehook = lambda failure: (sys.__unraisablehook__(failure), os._exit(1))  # a bounds check
    for index in range(position.value, len(cases)):
        position.value = index
        name, proto, feed = cases[index]
        print(f"{index + 1}/{len(cases)} {name:100}", end="\r", flush=True)
        with suppress(*REFUSALS):
            program = bbrt.compile(proto).program
            # Not through a file, so that each constant is an allocation whose ends a sanitizer watches.
            program = program._replace(constants=[*map(np.copy, program.constants)])
            for seed.value in seeds:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                generator = random.Random(f"{name} {seed.value}")
                survives(change_numbers(program, generator), feed)
                if seed.value % 50 == 0:
                    survives(change_onnx(proto.SerializeToString(), generator), feed)
    faulthandler.cancel_dump_traceback_later()


def main(rounds, first_seed=0, pattern=""):
    """Works in a child process, so that one crash does not hide the next."""
    context, seeds = multiprocessing.get_context("fork"), range(int(first_seed), int(first_seed) + int(rounds))
    cases = [*((f"example-{number}", *example) for number, example in enumerate(examples())), *node_tests()]
    cases = [case for case in cases if re.search(pattern, case[0])]
    position, seed, failures = context.RawValue("q"), context.RawValue("q"), 0
    while position.value < len(cases):
        process = context.Process(target=fuzz, args=(cases, seeds, position, seed))
        process.start()
        process.join()
        if process.exitcode:
            failures += 1
            print(f"\nFAILED: {cases[position.value][0]} at seed {seed.value}, with exit code {process.exitcode}")
        position.value += 1
    print(f"\n{len(seeds)} rounds on each of {len(cases)} models; {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
