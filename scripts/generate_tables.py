"""Writes bbrt/compiler/frontend/tables from onnx and the registry: `python -m scripts.generate_tables`."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from bbrt.compiler.frontend import tables
from bbrt.compiler.frontend.schemas import Schema, summary_of

FOLDER = Path(tables.__file__).parent
NOTICE = "# Written by `python -m scripts.generate_tables`.\n# ruff: noqa: E501\n# fmt: off\n"
BYTES_A_LINE = 48

# In a fresh process, so that only the files of ops/ have registered anything.
LIST_OPERATORS = """
import sys
from bbrt.compiler.frontend import registry

def home():
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals["__name__"].removeprefix(registry.PACKAGE + ".")

class Listing(dict):
    def __setitem__(self, key, function):
        print(home(), *key, sep=",")
        super().__setitem__(key, function)

registry._functions = Listing()
registry.operators()
"""


def descriptor_lines() -> Iterator[str]:
    file = FileDescriptorProto()
    onnx.ModelProto.DESCRIPTOR.file.CopyToProto(file)
    data = file.SerializeToString(deterministic=True)
    yield f'"""The FileDescriptorProto of {file.name}, from onnx {onnx.__version__} (Apache License 2.0)."""\n{NOTICE}'
    yield "ONNX_PROTO = ("
    for start in range(0, len(data), BYTES_A_LINE):
        yield f"    {data[start : start + BYTES_A_LINE]!r}"
    yield ")"


def schema_lines() -> Iterator[str]:
    domains: dict[str, dict[str, dict[int, Schema]]] = {}
    opsets: dict[str, int] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: (each.name, each.since_version)):
        opsets[schema.domain] = max(opsets.get(schema.domain, 0), schema.since_version)
        versions, summary = domains.setdefault(schema.domain, {}).setdefault(schema.name, {}), summary_of(schema)
        if not versions or versions[max(versions)] != summary:
            versions[schema.since_version] = summary
    yield f'"""The fields of each `Schema` of onnx {onnx.__version__}, from the opset that changes them."""\n{NOTICE}'
    yield "from typing import Any\n"
    yield f"OPSETS = {dict(sorted(opsets.items()))}"
    yield "SCHEMAS: dict[str, dict[str, dict[int, tuple[Any, ...]]]] = {"
    for domain, operators in sorted(domains.items()):
        yield f"    {domain!r}: {{"
        for name, versions in operators.items():
            yield f"        {name!r}: { {since: tuple(summary) for since, summary in versions.items()} },"
        yield "    },"
    yield "}"


def operator_lines() -> Iterator[str]:
    listing = subprocess.check_output([sys.executable, "-c", LIST_OPERATORS], text=True)
    files: dict[tuple[str, str], list[str]] = {}
    for file, domain, name in sorted(line.split(",") for line in listing.splitlines()):
        files.setdefault((file, domain), []).append(name)
    yield f'"""The operators that each file of ops/ registers in each domain."""\n{NOTICE}'
    yield "FILES = {"
    for key, names in files.items():
        yield f"    {key}: {tuple(names)},"
    yield "}"


def text_of(lines: Iterator[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    for name, lines in (("descriptor", descriptor_lines), ("schemas", schema_lines), ("operators", operator_lines)):
        (FOLDER / f"{name}.py").write_text(text_of(lines()), encoding="utf-8")
