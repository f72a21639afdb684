"""Runs kernels on arrays that touch unreadable pages, so that a stray load or store crashes the test.

Bounds checks see only a vector's first lane; these pages see all of them.
"""

import ctypes
import mmap

import numpy as np

from bbrt._kernels import find
from bbrt.compiler.primitives.chains import RegisterStep
from bbrt.kernels.arguments import arrange, arrange_outputs
from bbrt.program import ELEMENT_NAMES
from bbrt.runtime.direct import run_kernel

FILLER = 0xFF  # NaN in every float type, so an output that was never written stands out
libc = ctypes.CDLL(None, use_errno=True)


def guarded_bytes(count, side):
    """`count` bytes of filler whose "end" or "start" touches an unreadable page."""
    page = mmap.PAGESIZE
    usable = -(-count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for offset in (0, page + usable):
        if libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = {"start": page, "end": page + usable - count}[side]
    memory[start : start + count] = FILLER
    return memory[start : start + count]


def guarded_like(array, side="end"):
    """An array of filler with the shape, type and strides of `array`, and the bytes that it spans."""
    if array.size == 0:
        memory = guarded_bytes(0, side)
        return np.ndarray(array.shape, array.dtype, memory), memory
    span = array.itemsize + sum((size - 1) * stride for size, stride in zip(array.shape, array.strides))
    memory = guarded_bytes(span, side)
    return np.ndarray(array.shape, array.dtype, memory, strides=array.strides), memory


def guarded(array, side="end"):
    """A copy of `array`, with the same strides, whose "end" or "start" touches an unreadable page."""
    array = np.asarray(array)
    copy, _ = guarded_like(array, side)
    copy[...] = array
    return copy


def scattered(array, random, contiguous_axes=0):
    """The same values with random strides: axes in any order in memory, and gaps. The last few axes stay dense."""
    free = array.ndim - contiguous_axes
    order = [*random.permutation(free), *range(free, array.ndim)]
    strides, stride = [0] * array.ndim, 1
    for axis in reversed(order):
        if axis < free:
            stride += int(random.choice([0, 0, 0, 1, 3]))
        strides[axis] = stride * array.itemsize
        stride *= max(array.shape[axis], 1)
    copy = np.ndarray(array.shape, array.dtype, np.zeros(stride * array.itemsize, np.uint8), strides=strides)
    copy[...] = array
    return copy


def run_guarded(kernel, outputs, /, **arguments):
    """Runs a kernel with its operands ending at a guard page, and again starting at one, and returns its outputs.

    `outputs` is an array that gives only a shape, a type and strides. Several are given as a dict by name, and come
    back as a list in the same order. Both runs must agree, and leave the inputs and the gaps in strided outputs alone.
    """
    contract = find(kernel).contract
    inputs, parameters = arrange(contract, arguments)
    if not isinstance(outputs, dict):
        return run_in_order(kernel, inputs, [outputs], parameters)[0]
    results = dict(zip(contract.outputs, run_in_order(kernel, inputs, arrange_outputs(contract, outputs), parameters)))
    return [results[name] for name in outputs]


def run_in_order(kernel, inputs, outputs, parameters):
    results = []
    for side in ("end", "start"):
        sources = [guarded(array, side) for array in inputs]
        targets = [guarded_like(array, side) for array in outputs]
        run_kernel(kernel, [typed(array) for array in sources], [typed(array) for array, _ in targets], parameters)
        for source, original in zip(sources, inputs):
            assert source.tobytes() == np.asarray(original).tobytes(), "the kernel wrote to an input"
        results.append([array.copy() for array, _ in targets])
        for array, memory in targets:
            array.view(f"V{array.itemsize}")[...] = bytes([FILLER] * array.itemsize)
            assert (memory == FILLER).all(), "the kernel wrote between an output's elements"
    for first, second in zip(*results):
        assert first.tobytes() == second.tobytes(), "the result depends on where the operands lie"
    return results[0]


def typed(array):
    return ELEMENT_NAMES.index(array.dtype.name), array


def step(function, dtype, result, *registers):
    """One step of an element-wise chain. Operands that it does not use repeat the last."""
    a, b, c = (registers + registers[-1:] * 2)[:3]
    return RegisterStep(function, ELEMENT_NAMES.index(np.dtype(dtype).name), result, a, b, c)


def run_chain(output, inputs, *steps):
    return run_guarded("elementwise.chain", output, chain_inputs=inputs, chain_steps=steps)
