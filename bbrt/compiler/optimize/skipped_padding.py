"""Leaves out the tokens at the end of each sequence that no output depends on.

Nothing is assumed of a mask. Each run works out how many tokens of each sequence are read, by what follows the layers
and by the attention of those tokens, and the layers run on these alone, packed end to end. Attention still applies its
masks, so holes and left padding only make the sequences longer.
"""

from __future__ import annotations

from typing import NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by, options
from bbrt.compiler.ir.elements import FLOAT32, INT64
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.rewriting import rewrite
from bbrt.compiler.optimize.row_wise import rebuilt
from bbrt.compiler.optimize.token_rows import TokenRows, bias_of, has_mask, is_causal, is_limited_by_mask
from bbrt.compiler.primitives.attention import attention, packed_attention
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.elementwise import equal, mapped, maximum, minimum, not_equal, operands_of, where
from bbrt.compiler.primitives.indexing import INDEXED, following_all_but, gathered, scatter, take
from bbrt.compiler.primitives.packed_rows import PackedRows, flagged_lengths, seen_lengths
from bbrt.compiler.primitives.products import product
from bbrt.compiler.primitives.quantization import dynamic_range
from bbrt.compiler.primitives.views import broadcasted, full, reshape, sliced


class Reading(NamedTuple):
    """Which tokens a node outside the layers reads: the `first` few, and those that the other fields name."""

    first: int = 1
    flags: Value | None = None  # [batch, tokens] once reshaped
    is_set: bool = True  # whether the tokens that are read are those whose flags are not zero
    attention: Node | None = None  # those that its queries see
    lookup: Node | None = None  # those at its indices


def _reading_by_flags(flags: Value, axis: int, rows: TokenRows, is_set: bool = True) -> Reading | None:
    """For a mask with its tokens along `axis`, which may have been expanded and then cast."""
    cast_from = operands_of(flags, Function.CAST)
    if cast_from and cast_from[0].element == INT64 and flags.element == FLOAT32:  # this cast makes no new zeros
        flags = cast_from[0]
    if flags.size != rows.batch * rows.tokens and (node := made_by(flags, broadcasted)):
        flags = node.inputs[0]
    is_by_token = (flags.shape[0], flags.shape[axis], flags.size) == (rows.batch, rows.tokens, rows.batch * rows.tokens)
    return Reading(flags=flags, is_set=is_set) if is_by_token and flags not in rows.late else None


def _reading_by_attention(node: Node, rows: TokenRows) -> Reading | None:
    queries = dims.maximum(*(mask.shape[2] for mask in node.inputs[3:5] if mask.rank), 1)
    is_plain = is_limited_by_mask(node) and not node.inputs[5].rank and rows.late.isdisjoint(node.inputs[3:])
    return Reading(queries, attention=node) if is_plain and isinstance(queries, int) else None


def _follows(lookup: Node) -> tuple[int, ...]:
    if lookup.op is take:
        return tuple(lookup.attributes["follows"])
    return following_all_but(lookup.attributes["axis"], lookup.inputs[0].rank)


def _looked_up(lookup: Node, rows: TokenRows) -> Value:
    """Flags for the tokens that it reads, such as each sequence's last real one."""
    (x, indices), axis, follows = lookup.inputs, rows.axes[lookup.inputs[0]], _follows(lookup)
    shape = lookup.output.shape
    if lookup.op is gathered:
        shape = (rows.batch, indices.size) if axis else (indices.size,)
        indices = reshape(indices, (1, indices.size, 1) if axis else (indices.size, 1))
    table, follows = ((rows.batch, rows.tokens), (follows[0], INDEXED)) if axis else (x.shape[:1], (INDEXED,))
    flags: Value = scatter(full(table, 0, INT64), indices, full(shape, 1, INT64), follows=follows, reduction="none")
    return flags


def _reading(node: Node, position: int, rows: TokenRows) -> Reading | None:
    """What the node reads of the rows that are this input of its. None stands for all of them."""
    if node.op is dynamic_range:  # padded rows widen the range, so leaving them out changes how the others round
        return Reading() if options().skip_padding else None
    if node.bodies:
        return None
    attributes, axis = node.attributes, rows.axes[node.inputs[position]]
    if node.op in (gathered, take):
        follows = _follows(node)
        is_by_token = follows[axis] == INDEXED and INDEXED not in follows[1:axis] + follows[axis + 1 :]
        return Reading(lookup=node) if position == 0 and is_by_token and node.inputs[1] not in rows.late else None
    if not axis:
        return None
    if node.op is sliced and attributes["axis"] == axis:
        end = dims.bounds(attributes["start"] + (attributes["count"] - 1) * attributes["step"] + 1)[1]
        return Reading(end) if end < dims.bounds(rows.tokens)[1] // 2 else None
    if node.op is attention and position in (1, 2) and axis == 2:
        return _reading_by_attention(node, rows)
    if node.op is product and position == 1 and axis == node.output.rank - 2:
        return _reading_by_flags(node.inputs[0], axis + 1, rows)
    if node.op is mapped and attributes["function"] == Function.MULTIPLY:
        return _reading_by_flags(node.inputs[1 - position], axis, rows)
    if node.op is mapped and attributes["function"] == Function.WHERE and position:
        return _reading_by_flags(node.inputs[0], axis, rows, is_set=position == 1)
    return None


def _find_readings(graph: Graph, rows: TokenRows) -> list[Reading]:
    """Drops from `rows` each node of which all rows are read, and gives what is read of the others."""
    readings: dict[Value, list[Reading | None]] = {value: [None] for value in graph.outputs}
    for node in reversed(graph.nodes):
        if node in rows.operands and None in readings.get(node.output, ()):
            rows.drop(node)
        if node not in rows.operands:
            for position, x in enumerate(node.reads):
                if x in rows.axes:
                    readings.setdefault(x, []).append(_reading(node, position, rows))
    return [reading for x, found in readings.items() if x in rows.axes for reading in found if reading]


def _lengths(rows: TokenRows, readings: list[Reading]) -> Value:
    """How many tokens of each sequence have to be computed."""
    count = max(1, *(reading.first for reading in readings))
    lengths = full((rows.batch,), count, INT64)
    flagged = [(each.flags, each.is_set) for each in readings if each.flags]
    flagged += [(_looked_up(each.lookup, rows), True) for each in readings if each.lookup]
    for flags, is_set in dict.fromkeys(flagged):
        is_read = (not_equal if is_set else equal)(reshape(flags, (rows.batch, rows.tokens)), 0)
        lengths = maximum(lengths, flagged_lengths(is_read))
    lengths = minimum(lengths, tensor_of(rows.tokens))
    nodes = [node for node in rows.operands if node.op is attention and not is_causal(node)]
    nodes += [reading.attention for reading in readings if reading.attention]
    kinds = {(*node.inputs[3:5], node.attributes["scoring"]._replace(scale=1.0)): node for node in nodes}
    biases = [bias_of(node, rows.tokens) for node in kinds.values()]

    def grown(lengths: Value) -> Value:
        for bias in biases:
            lengths = seen_lengths(lengths, bias)
        return lengths

    lengths = grown(lengths)
    if len(biases) > 1:  # the tokens that one mask adds may see further through another
        lengths = where(equal(grown(lengths), lengths), lengths, tensor_of(rows.tokens))
    return lengths


class _Packer:
    """Builds the layers again on packed rows."""

    def __init__(self, rows: TokenRows, readings: list[Reading]) -> None:
        self.rows, self.readings = rows, readings
        self.packed_rows: PackedRows | None = None
        self.packed: dict[Value, Value] = {}  # by the unpacked value that replaces a node's output

    def __call__(self, node: Node) -> Value | list[Value] | None:
        if node.op is dynamic_range and node.inputs[0] in self.packed:
            ranges: list[Value] = dynamic_range(self.packed[node.inputs[0]])
            return ranges
        if node not in self.rows.operands:
            return None
        if not self.packed_rows:
            self.packed_rows = PackedRows(_lengths(self.rows, self.readings), self.rows.tokens)
        form, axis = self.packed_rows, self.rows.axes[node.output]
        inputs = [
            x if each is None else self.packed.get(x) or form.pack(x, each)
            for x, each in zip(node.inputs, self.rows.operands[node])
        ]
        if node.op is attention:
            result = packed_attention(*inputs, form.starts, longest=form.tokens, **node.attributes)
        else:
            result = rebuilt(node, inputs, form.sizes(axis))
        unpacked = form.unpack(result, axis)  # it is pruned unless a node outside the layers reads it
        self.packed[unpacked] = result
        return unpacked


def skip_unread_padding(graph: Graph) -> None:
    first = next((node for node in graph.nodes if node.op is attention and (has_mask(node) or is_causal(node))), None)
    if not first or (tokens := first.inputs[1].shape[2]) in (0, 1):
        return
    rows = TokenRows(graph, first.output.shape[0], tokens)
    readings = _find_readings(graph, rows)
    if not readings or not any(node.op is attention for node in rows.operands):
        return
    early = set(rows.early)
    graph.nodes.sort(key=lambda node: node not in early)  # the masks are needed before the first row
    rewrite(graph, _Packer(rows, readings))
    prune(graph)
