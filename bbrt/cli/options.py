"""The options that several commands share."""

from __future__ import annotations

import argparse
import math
from typing import Any

import bbrt
from bbrt.runtime.options import PRECISIONS
from bbrt.terminal import progress


def shape(text: str) -> tuple[str, list[int | str]]:
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not name or not all(part.isdecimal() or part.isidentifier() for part in parts):
        raise argparse.ArgumentTypeError(f"expected an input and its sizes, such as x=1,3,h,w; found {text!r}")
    return name, [int(part) if part.isdecimal() else part for part in parts]


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, found {text!r}")
    return float(text)


def add_shapes(
    parser: argparse.ArgumentParser, help: str = "an input's shape, as in x=1,3,h,w; a name leaves that axis open"
) -> None:
    parser.add_argument("--shape", type=shape, action="append", default=[], metavar="NAME=SIZES", help=help)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=PRECISIONS, help="of weights and products (default: f32)")


def add_skip_padding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-padding", action="store_true", help="give zeros where the attention mask is 0, sooner")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=count, metavar="N", help="default: the cores that this process may use")


def load_options(options: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given, since a .bbrt file is already compiled."""
    given = {name: getattr(options, name, None) for name in ("precision", "threads", "skip_padding")}
    given["shapes"] = dict(getattr(options, "shape", []))
    return {name: value for name, value in given.items() if value}


def load(options: argparse.Namespace, **overrides: Any) -> bbrt.Model:
    with progress(f"loading {options.model}"):
        return bbrt.load(options.model, **load_options(options) | overrides)
