"""What `skip_padding` means: outputs are zeros where the attention mask is 0. skipped_padding.py saves the work."""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, options
from bbrt.compiler.ir.checks import declared_alike
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, FLOATS, INTEGERS
from bbrt.compiler.ir.graph import Graph, Value
from bbrt.compiler.optimize.token_rows import TokenRows, bias_of, has_mask
from bbrt.compiler.primitives.attention import attention
from bbrt.compiler.primitives.elementwise import less, not_equal, where
from bbrt.compiler.primitives.views import broadcast_to, reshape, slice_axis
from bbrt.kernels.sequences.lengths import HIDING_GAP

MASK_NAMES = ("attention_mask", "attn_mask", "input_mask")  # under other names, 1 often marks the padding
NUMBERS = {BOOL, *INTEGERS, *FLOATS}


def _real_tokens(graph: Graph) -> list[Value]:
    """[batch, tokens] bools, from the inputs that are named as masks, or else from attention's own mask of its keys."""
    named = [x for x in graph.inputs if x.rank == 2 and x.name.endswith(MASK_NAMES) and x.element in NUMBERS - FLOATS]
    if named:
        return [not_equal(x, 0) for x in named]
    for node in graph.nodes:
        if node.op is attention and has_mask(node):
            batch, _, tokens, _ = node.inputs[1].shape
            bias = bias_of(node, tokens)
            if bias.shape == (batch, 1, 1, tokens) and node.output.shape[1] == tokens and not bias.is_fixed:
                return [reshape(less(-HIDING_GAP, bias), (batch, tokens))]
    return []


def _covers(size: Dim, target: Dim) -> bool:
    """Whether an axis of a mask stands for an output's: the model broadcasts it to that, or declares them alike."""
    if size == target or declared_alike(size, target):
        return True
    return not isinstance(target, int) and dims.broadcast(size, target) == target


def _zeroed(y: Value, masks: list[Value], graph: Graph) -> Value:
    fitting = [mask for mask in masks if y.rank > 1 and all(map(_covers, mask.shape, y.shape))]
    if len(fitting) != 1 or y.element not in NUMBERS or y in graph.inputs:
        return y
    (batch, tokens), (mask,) = y.shape[:2], fitting
    if y.rank == 2 and isinstance(tokens, int) and y not in TokenRows(graph, batch, tokens).axes:
        return y  # such as a sentence's embedding, which happens to be as wide as the sentence is long
    count = dims.minimum(tokens, mask.shape[1])  # a decoder's mask begins with its past tokens
    own = broadcast_to(slice_axis(mask, 1, mask.shape[1] - count, count), (batch, tokens))
    return where(reshape(own, (batch, tokens, *(1,) * (y.rank - 2))), y, 0)


def zero_padded_outputs(graph: Graph) -> None:
    if not options().skip_padding:
        return
    current = builder()
    current.nodes, current.memory, current.sources = [], {}, ("skip_padding",)
    masks = _real_tokens(graph)
    graph.outputs = [_zeroed(y, masks, graph) for y in graph.outputs]
    graph.nodes = [*graph.nodes, *current.nodes]
