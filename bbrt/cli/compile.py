"""Compile a model into a .bbrt file, which loads at once and runs without onnx.

bbrt compile net.onnx -o net.bbrt --shape x=1,3,h,w
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import bbrt
from bbrt.cli.options import add_precision, add_shapes, add_skip_padding, load_options
from bbrt.terminal import progress, show


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="default: the model's path, ending in .bbrt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output(parser)
    add_shapes(parser)
    add_precision(parser)
    add_skip_padding(parser)


def execute(options: argparse.Namespace) -> None:
    with progress(f"compiling {options.model}"):
        model = bbrt.compile(options.model, **load_options(options))
    write(model, output_of(options))


def output_of(options: argparse.Namespace) -> str:
    output: str = options.output or str(Path(options.model).with_suffix(".bbrt"))
    if os.path.exists(output) and os.path.samefile(output, options.model) and Path(output).suffix != ".bbrt":
        raise bbrt.Error(f"the output would replace the model, {options.model!r}; name another file with -o")
    return output


def write(model: bbrt.Model, output: str) -> None:
    with progress(f"writing {output}"):
        model.save(output)
    show(f"wrote {output}: {os.path.getsize(output):,} bytes")
