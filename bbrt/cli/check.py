"""Say whether a model can run, and list all in it that cannot.

    bbrt check net.onnx

For a .bbrt file, also compares every byte with its checksums.
"""

from __future__ import annotations

import argparse

import bbrt
from bbrt.cli.options import add_shapes, load, load_options
from bbrt.loading import verify
from bbrt.terminal import progress, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)


def execute(options: argparse.Namespace) -> None:
    with progress(f"verifying {options.model}"):
        is_saved = verify(options.model)
    if is_saved:
        model = load(options)
        show(f"{options.model}: ok; its checksums match")
    else:
        with progress(f"compiling {options.model}"):
            model = bbrt.compile(options.model, **load_options(options))
        show(f"{options.model}: ok; every operator is supported")
    if model.program.is_outline:
        show("note: a rank or size is not known until it runs, so its types were not checked; --shape may settle it")
    program = model.program
    hosted = [source for line, source in zip(program.listing, program.sources) if line.split()[0] == "host"]
    show(*(f"note: {source} runs in Python" for source in dict.fromkeys(hosted)))
