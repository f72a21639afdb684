"""Compile, quantise, run, inspect, time and check ONNX models.

The exit status is 0 on success, 1 if the model, a file or an input is at fault, and 2 for a wrong command line.
"""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import bbrt
from bbrt.cli import bench, check, compile, inspect, quantize, run
from bbrt.terminal import printable

COMMANDS = {"compile": compile, "quantize": quantize, "run": run, "inspect": inspect, "bench": bench, "check": check}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bbrt", description=__doc__)
    parser.add_argument("--version", action="version", version=f"bbrt {bbrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("model", help="an .onnx or .bbrt file")
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's names and text may lie outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = make_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and ("inputs" not in options or any(argument.startswith("-") for argument in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops collecting a list at the first option
        options.inputs = [*options.inputs, *rest]
    try:
        status = options.execute(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; without this, Python complains again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (bbrt.Error, OSError, MemoryError) as error:
        print("bbrt: error:", "\n  ".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    return status or 0
