"""The nodes that `partition` takes out of a model, as the compiler knows them."""

from __future__ import annotations

from typing import Any

import onnx

from bbrt.compiler.frontend.passes.expand import expand_node
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import graph as ir
from bbrt.errors import ModelError
from bbrt.roles.clock import SECOND

DOMAIN = "bbrt"
ROLE = "bbrt.role"  # in a node's metadata
OPERATORS = ("Send", "Interval", "Collect", "State", "GetState", "SetState")


def _refuse(*inputs: Any, **attributes: Any) -> None:
    raise ModelError("a program with roles does not run as one model; give it to bbrt.partition")


for _name in OPERATORS:
    operator(_refuse, name=_name, domain=DOMAIN)

# The expand pass takes defaults from schemas.
onnx.defs.register_schema(
    onnx.defs.OpSchema(
        "Interval",
        DOMAIN,
        1,
        outputs=[onnx.defs.OpSchema.FormalParameter("ticks", "tensor(int64)")],
        attributes=[onnx.defs.OpSchema.Attribute("nanoseconds", onnx.helper.make_attribute("nanoseconds", SECOND))],
    )
)


def kind_of(node: onnx.NodeProto) -> str | None:
    return node.op_type if node.domain == DOMAIN and node.op_type in OPERATORS else None


def role_of(node: onnx.NodeProto) -> str | None:
    return next((entry.value for entry in node.metadata_props if entry.key == ROLE), None)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    given = {
        each.name: each.s.decode() if each.HasField("s") else onnx.helper.get_attribute_value(each)
        for each in node.attribute
    }
    expanded = ir.Node(ir.Operation(DOMAIN, node.op_type, 1), [], [], given, ())
    expand_node(expanded)
    return expanded.attributes
