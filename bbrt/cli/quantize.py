"""Quantise a model within a measured error, into a .bbrt file.

bbrt quantize net.onnx --samples inputs.npz --tolerance 0.05 -o net.bbrt
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

import numpy as np

import bbrt
from bbrt.cli.arrays import read_inputs
from bbrt.cli.compile import add_output, output_of, write
from bbrt.cli.options import add_precision, add_shapes, add_skip_padding, add_threads, load, load_options
from bbrt.program import Port
from bbrt.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--samples",
        required=True,
        nargs="+",
        metavar="FILE",
        help="an .npz with an array for each input, or an .npy, whose first axis counts the samples",
    )
    parser.add_argument("--tolerance", type=float, default=0.05, help="each output's relative error (default: 0.05)")
    parser.add_argument("--bits", type=int, choices=[8, 4], default=8, help="of the weights of products (default: 8)")
    add_output(parser)
    add_shapes(parser)
    add_precision(parser)
    add_skip_padding(parser)
    add_threads(parser)


def _feeds(paths: Sequence[str], ports: Sequence[Port]) -> Iterator[dict[str, np.ndarray]]:
    """An array with an axis more than its input is a stack of feeds. Any other is cut into the smallest batches."""
    shapes = {port.name: port.shape for port in ports}
    for path in paths:
        stacks = {}
        for name, array in read_inputs([path], ports).items():
            shape = shapes.get(name)
            if shape and array.ndim == len(shape):
                batch = shape[0] if isinstance(shape[0], int) else 1
                if not batch or len(array) % batch:
                    raise bbrt.InputError(f"{name!r} in {path!r} does not divide into batches of {batch}")
                array = array.reshape(len(array) // batch, batch, *array.shape[1:])
            stacks[name] = np.atleast_1d(array)
        counts = {name: len(stack) for name, stack in stacks.items()}
        if len(set(counts.values())) != 1:
            raise bbrt.InputError(f"the arrays in {path!r} must hold as many samples each; found {counts}")
        for number in range(max(counts.values())):
            yield {name: stack[number, ...] for name, stack in stacks.items()}


def execute(options: argparse.Namespace) -> None:
    output, feeds = output_of(options), _feeds(options.samples, load(options).program.inputs)
    model = bbrt.quantize(options.model, feeds, tolerance=options.tolerance, bits=options.bits, **load_options(options))
    show(*str(model.report).split("\n"))
    write(model, output)
