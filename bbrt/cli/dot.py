"""An op list as a Graphviz graph."""

from __future__ import annotations

import html

from bbrt.program import Program
from bbrt.terminal import printable


def _node(number: int, shape: str, *lines: str) -> str:
    """Graphviz reads both backslashes and HTML's entities in a quoted label."""
    label = "\\n".join(html.escape(printable(line)).replace("\\", "\\\\") for line in lines if line)
    return f'  {number} [shape={shape}, label="{label.encode("ascii", "xmlcharrefreplace").decode()}"];'


def draw(program: Program) -> str:
    """Instructions that touch no data, such as `bind`, are left out."""
    flows = [] if program.flows is None else program.flows.tolist()
    joined = {number for flow in flows for number in flow}
    first_output = len(program.inputs) + len(program.listing)
    lines = [_node(number, "ellipse", repr(port)) for number, port in enumerate(program.inputs)]
    for position, (text, source) in enumerate(zip(program.listing, program.sources)):
        if len(program.inputs) + position in joined:
            kernel, _, operands = text.partition(" ")
            lines.append(_node(len(program.inputs) + position, "box", f"{position} {kernel}", operands, source))
    lines += [_node(number, "ellipse", repr(port)) for number, port in enumerate(program.outputs, first_output)]
    lines += [f"  {writer} -> {reader};" for writer, reader in flows]
    return "\n".join(["digraph model {", *lines, "}"])
