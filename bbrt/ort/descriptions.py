"""A model's inputs, outputs and properties, in ONNX Runtime's words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bbrt.program import ELEMENT_NAMES, OBJECT, Port, Program

_RENAMED = {"float32": "float", "float64": "double", "object": "undefined"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1  # ONNX Runtime's mark for none


def _element_name(element: int) -> str:
    return _RENAMED.get(ELEMENT_NAMES[element], ELEMENT_NAMES[element].replace("_", ""))


def tensor_type(element: int) -> str:
    return f"tensor({_element_name(element)})"


def _container_type(container: list[Any]) -> str:
    kind, first, *rest = container
    if kind == "tensor":
        return tensor_type(first)
    if kind == "map":
        return f"map({_element_name(first)},{_container_type(rest[0])})"
    return f"{'seq' if kind == 'sequence' else kind}({_container_type(first)})"


def _size(found: int | str, declared: int | str | None, names: set[Any]) -> int | str | None:
    """A fixed size, or else what the file says, or else the name of the input's axis that it equals."""
    return found if isinstance(found, int) else declared or (found if found in names else None)


def describe_ports(program: Program, ports: list[Port], are_outputs: bool = False) -> list[NodeArg]:
    shapes = (program.declared or {}).get("shapes", {})
    names = {size for port in program.inputs for size in shapes.get(port.name) or ()} if are_outputs else set()
    described = []
    for port in ports:
        declared = shapes.get(port.name) or []
        if port.element == OBJECT and port.container:
            described.append(NodeArg(port.name, _container_type(port.container), list(declared)))
            continue
        shape = () if port.shape == ("...",) else port.shape
        declared = declared if len(declared) == len(shape) else [None] * len(shape)
        sizes = [_size(found, size, names) for found, size in zip(shape, declared)]
        described.append(NodeArg(port.name, tensor_type(port.element), sizes))
    return described


def describe_model(program: Program) -> ModelMetadata:
    return ModelMetadata(dict(program.metadata), **(program.declared or {}).get("properties", {}))
