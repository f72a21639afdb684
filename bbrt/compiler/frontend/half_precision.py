"""Arithmetic on float16 and bfloat16 runs in float32, and does not round from one operator to the next.

Such an operator is lowered just as its float32 form is, so it gets the same fusions. Each result is then cast to its
declared type, which is what outputs, bodies' results and sequences get; the next operator reads the float32 value from
before that cast, so most of the casts are dead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import builder, each_output, made_by
from bbrt.compiler.ir.elements import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, STRING, UINT8
from bbrt.compiler.ir.graph import Operation, Value
from bbrt.compiler.primitives.elementwise import cast, mapped
from bbrt.compiler.primitives.indexing import scatter
from bbrt.compiler.primitives.lazy_weights import MIN_SMALL_WEIGHTS, converted_weights, is_stored_matrix
from bbrt.compiler.primitives.objects import items_of, listed
from bbrt.compiler.primitives.views import broadcasted, concatenate, reshaped, transposed

Build = Callable[..., Value | Sequence[Value]]

HALVES = (FLOAT16, BFLOAT16)
CASTS = frozenset({"Cast", "CastLike"})
# These take their operands as declared: they read only types or bits, pass values on, or name their results' types.
AS_DECLARED = frozenset(
    """Bernoulli BitCast EyeLike Gradient Identity If IsInf Loop MelWeightMatrix MemcpyFromHost MemcpyToHost
    OneHot Optional OptionalGetElement OptionalHasElement RandomNormalLike RandomUniformLike Scan SequenceAt
    SequenceConstruct SequenceErase SequenceInsert SequenceLength SequenceMap Shape Size""".split()  # noqa: SIM905
)
# These only move elements, so data that no arithmetic has touched stays half as wide.
MOVES = frozenset(
    """CenterCropPad Compress Concat ConcatFromSequence DepthToSpace DynamicSlice Expand Flatten Gather
    GatherElements GatherND Reshape ReverseSequence Scatter ScatterElements ScatterND Slice SpaceToDepth Split
    SplitToSequence Squeeze TensorScatter Tile Transpose Trilu Unsqueeze""".split()  # noqa: SIM905
)
OWN_ARITHMETIC = frozenset({"Cholesky", "SolveTriangular"})
# A float result has the type of the first float input, except for these: the input for each, or None for its own type.
TYPED_BY: dict[str, tuple[int | None, ...]] = {
    "Attention": (0, 0, 2, 0),
    "BatchNormalization": (0, 3, 3, 3, 3),
    "GroupQueryAttention": (0, 3, 3, 0),
    "LayerNormalization": (0, None, None),
    "LinearAttention": (0, 3, 3),
    "MoEGroupRouter": (0, None, None),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (0, None, None, 0),
    "SkipSimplifiedLayerNormalization": (0, None, None, 0),
}
CACHES = {"GroupQueryAttention": (3, 4)}  # inputs that an operator writes into, and so takes as declared
EXACT_IN_HALVES = (BOOL, INT8, UINT8)
MAX_MOVES = 4  # between a cache that an operator is given and the one that it returns


def does_arithmetic(domain: str, name: str, attributes: Mapping[str, Any]) -> bool:
    """Whether an operator's float32 form, between casts, does its job."""
    if domain not in ("", "com.microsoft"):
        return domain == "bbrt" and name in OWN_ARITHMETIC
    if name in MOVES:
        return bool(attributes.get("reduction", "none") != "none")
    return name not in AS_DECLARED and name not in CASTS


def _as_float32(x: Value) -> Value:
    """Casts before any view, since that may be a broadcast. Large weights stay small for now."""
    if x.node and x.node.op in (broadcasted, reshaped, transposed):
        return x.node.op(_as_float32(x.node.inputs[0]), **x.node.attributes)  # type: ignore[no-any-return]
    if is_stored_matrix(x) and x.size >= MIN_SMALL_WEIGHTS:  # type: ignore[operator]
        return converted_weights(x, element=FLOAT32)  # type: ignore[no-any-return]
    return cast(x, FLOAT32)


def _moved(wide: Value, element: int, moves: int = MAX_MOVES) -> Value | None:
    """`wide` in its declared type, if it is largely data that came in that type, such as a key/value cache."""
    node = wide.node
    if node is None or wide.is_lazy:
        return None
    if node.op is mapped and node.attributes["function"] == Function.CAST and node.inputs[0].element == element:
        return node.inputs[0]
    if not moves or node.op not in (concatenate, scatter, reshaped, transposed):
        return None
    if node.attributes.get("reduction", "none") != "none":
        return None
    found = [_moved(each, element, moves - 1) for each in node.inputs]
    if not (found[0] if node.op is scatter else any(found)):
        return None
    inputs = [new or (cast(old, element) if old.element == FLOAT32 else old) for old, new in zip(node.inputs, found)]
    return node.op(*inputs, **node.attributes)  # type: ignore[no-any-return]


def _tensors_in(value: Value | None) -> list[Value]:
    return [] if value is None else items_of(value) or [value]


def _declared_elements(operation: Operation, inputs: Sequence[Value | None], count: int) -> list[int]:
    """For each result, the type that it has if the operator's float32 form gives float32."""
    floats = (each.element for value in inputs for each in _tensors_in(value))
    first = next((element for element in floats if element in (*HALVES, FLOAT32, FLOAT64)), FLOAT32)
    elements = [first] * count
    for index, position in enumerate(TYPED_BY.get(operation.name, ())[:count]):
        if position is None:
            elements[index] = FLOAT32
        elif position < len(inputs) and (source := inputs[position]):
            elements[index] = source.element
    return elements


class HalfPrecision:
    """Builds operators, and knows the float32 value behind each result that is declared narrower."""

    def __init__(self) -> None:
        self.unrounded: dict[Value, Value] = {}
        # Exporters put delicate work between a Cast up and a Cast down. ONNX Runtime does not round at the second if
        # arithmetic follows, and models depend on that to stay in range. Whatever else reads that Cast sees it round.
        self.cast_up: set[Value] = set()  # and what is computed from those
        self.before_cast_down: dict[Value, Value] = {}

    def call(
        self, operation: Operation, build: Build, inputs: list[Value | None], keywords: dict[str, Any]
    ) -> list[Value]:
        is_arithmetic = does_arithmetic(operation.domain, operation.name, keywords)
        if operation.name in CASTS and not operation.domain:
            return [self._cast(build, inputs, keywords)]
        tensors = [each for value in inputs for each in _tensors_in(value)]
        if is_arithmetic:
            widens = any(each.element in HALVES for each in tensors) or keywords.get("output_dtype") in HALVES
        else:
            widens = operation.name in MOVES and any(each in self.unrounded for each in tensors)
        results = self._in_float32(operation, build, inputs, keywords, is_arithmetic) if widens else None
        results = results or each_output(build(*inputs, **keywords))
        if not self.cast_up.isdisjoint(tensors):
            self.cast_up.update(each for each in results if each.element == FLOAT32)
        return results

    def _in_float32(
        self,
        operation: Operation,
        build: Build,
        inputs: list[Value | None],
        keywords: dict[str, Any],
        is_arithmetic: bool,
    ) -> list[Value] | None:
        """None for a sequence whose items only a run can tell."""
        named = keywords.get("output_dtype")
        if named in HALVES:
            keywords = keywords | {"output_dtype": FLOAT32}
        caches = CACHES.get(operation.name, ())
        operands = [
            self._widened(value, is_arithmetic) if value and position not in caches else value
            for position, value in enumerate(inputs)
        ]
        results = each_output(build(*operands, **keywords))
        if any(each.container and not items_of(each) for each in results):
            return None
        elements = [named] if named else _declared_elements(operation, inputs, len(results))
        return [self._declared(each, element) for each, element in zip(results, elements)]

    def _widened(self, x: Value, for_arithmetic: bool = False) -> Value:
        if items := items_of(x):
            return listed(*map(self._widened, items), element=FLOAT32)  # type: ignore[no-any-return]
        if x.element not in HALVES:
            return x
        if for_arithmetic and x in self.before_cast_down:
            return self.before_cast_down[x]
        return self.unrounded.get(x) or _as_float32(x)

    def _declared(self, wide: Value, element: int) -> Value:
        if items := items_of(wide):
            return listed(*(self._declared(item, element) for item in items), element=element)  # type: ignore[no-any-return]
        if wide.element != FLOAT32 or element not in HALVES:
            return wide
        count = len(builder().nodes)
        if wide.is_lazy:
            narrow: Value = converted_weights(wide, element=element)
        else:
            narrow = _moved(wide, element) or cast(wide, element)
        if narrow.constant is not None:
            narrow = Value(narrow.type, constant=narrow.constant)  # equal constants are shared, but not their sources
        elif not narrow.is_lazy and narrow.node not in builder().nodes[count:]:
            return narrow  # an operand, passed on as it came
        self.unrounded[narrow] = wide
        return narrow

    def _cast(self, build: Build, inputs: list[Value | None], keywords: dict[str, Any]) -> Value:
        x, *like = inputs
        assert x is not None
        to = like[0].element if like and like[0] else keywords["to"]
        if to in HALVES and (x.element in EXACT_IN_HALVES or (x.is_lazy and x.element == FLOAT32)):
            return self._declared(cast(x, FLOAT32), to)
        source = x
        if x.element in HALVES and to not in (x.element, STRING):
            source = self._widened(x) if to == FLOAT32 else self.unrounded.get(x, x)
        (y,) = each_output(build(source, *like, **keywords))
        if x.element in HALVES and to == FLOAT32 and y.constant is None:
            self.cast_up.add(y)
        elif to in HALVES and x in self.cast_up and made_by(y, mapped):
            self.before_cast_down[y] = x
        return y
