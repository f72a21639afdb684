"""Run a model on arrays from .npy or .npz files.

bbrt run net.bbrt x=in.npy -o out.npz
"""

from __future__ import annotations

import argparse

import numpy as np

from bbrt.cli.arrays import read_inputs, write_outputs
from bbrt.cli.options import add_precision, add_skip_padding, add_threads, load, seconds
from bbrt.terminal import progress, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="[NAME=]FILE", help="an .npy for one input, or an .npz of inputs by name"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz, or an .npy for one output (default: print)")
    parser.add_argument("--timeout", type=seconds, metavar="SECONDS", help="give up after this long")
    add_threads(parser)
    add_precision(parser)
    add_skip_padding(parser)


def execute(options: argparse.Namespace) -> None:
    model = load(options)
    feed = read_inputs(options.inputs, model.program.inputs)
    with progress("running"):
        results = model.run(feed, timeout=options.timeout)
    if options.output:
        write_outputs(options.output, results)
    for name, value in results.items():
        show(f"{name}: {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"{name}:")
        if not options.output:
            show(*str(value).splitlines())
