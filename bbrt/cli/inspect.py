"""Show a model's inputs, outputs and compiled op list.

bbrt inspect net.bbrt --dot | dot -Tsvg > net.svg
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from bbrt.cli.dot import draw
from bbrt.cli.options import add_precision, add_shapes, add_skip_padding, load
from bbrt.program import ELEMENT_NAMES, Port, Program
from bbrt.terminal import show

LONGEST_VALUE = 80  # of metadata in the listing; some models keep a whole vocabulary there


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)
    add_precision(parser)
    add_skip_padding(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--dot", action="store_true", help="print the flow of data as a graph for Graphviz")


def _port(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": ELEMENT_NAMES[port.element], "shape": port.shape}


def summary(program: Program) -> dict[str, Any]:
    return {
        "inputs": [_port(port) | {"optional": port.default >= 0} for port in program.inputs],
        "outputs": [_port(port) for port in program.outputs],
        "metadata": program.metadata,
        "weight_bytes": sum(constant.nbytes for constant in program.constants),
        "instructions": [
            {"kernel": line.split()[0], "text": line, "source": source}
            for line, source in zip(program.listing, program.sources)
        ],
    }


def execute(options: argparse.Namespace) -> None:
    model = load(options)
    if options.json:
        print(json.dumps(summary(model.program), indent=2))
    elif options.dot:
        print(draw(model.program))
    else:
        for key, value in model.metadata.items():
            show(f"metadata {key!r}: {value[:LONGEST_VALUE]!r}{'...' if value[LONGEST_VALUE:] else ''}")
        show(*model.explain().split("\n"))
