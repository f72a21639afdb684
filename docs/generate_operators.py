"""Writes docs/operators.md from the registry: `python -m docs.generate_operators`."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import onnx

from bbrt.compiler.frontend.lower import MAX_FORKS, apply_operator
from bbrt.compiler.frontend.ops.standard.casts import Cast
from bbrt.compiler.frontend.registry import operators
from bbrt.compiler.frontend.schemas import OPSETS, has_function_body
from bbrt.compiler.ir.building import Primitive
from bbrt.compiler.ir.graph import Operation
from bbrt.compiler.primitives.kernels import host
from bbrt.roles import operators as roles

PAGE = Path(__file__).with_name("operators.md")
ON_STRINGS = "on strings"
UNLESS_FOLLOWED = "unless the items are known when compiling"
SOMETIMES_HOST = {
    "Cast": "on strings, as is CastLike",
    "NonZero": "on strings and complex numbers",
    "If": "when the rank of a model's output depends on it",
    "STFT": "unless the signal is real, and its frames have a fixed step and a fixed length of up to 64",
    "LabelEncoder": "on string keys",
    "CategoryMapper": "on string keys",
    "OneHotEncoder": ON_STRINGS,
    "ConcatFromSequence": UNLESS_FOLLOWED,
    "SplitToSequence": UNLESS_FOLLOWED,
    **{f"Sequence{name}": UNLESS_FOLLOWED for name in ("At", "Construct", "Empty", "Erase", "Insert", "Length", "Map")},
}
INTRODUCTION = f"""# Operators

`python -m docs.generate_operators` writes this page from the registry. `bbrt check net.onnx` lists what a model uses
that is not supported.

A *host* operator calls Python, so it holds the GIL and costs microseconds; `explain()` shows it as `host`. The others
run on native kernels, or leave no instruction at all. One marked † is compiled from the function body in ONNX's schema.

## Conformance

bbrt passes 2,216 of the 2,228 node tests of onnx 1.24 (99.5%), and all 32 of its simple and light models, both directly
and after saving and loading. Of the other twelve, ten expect NumPy's random numbers, and two expect what the
specification does not say. `tests/conformance/remaining.toml` gives each with its reason, and
`scripts/test tests/conformance` runs them all.

## Limits and choices

| Subject | Behaviour |
|---|---|
| Inputs of undeclared rank | The model is compiled on the first call with each combination of ranks. `save`, `stream` and pickling need `shapes=`. For a sequence or an optional, `shapes=` gives the rank of the tensors inside. |
| If, with arms of different rank | What follows is compiled once for each arm, at up to {MAX_FORKS} such forks. An arm that does not suit what follows is an error only when it is taken. |
| Loop and Scan | A carried value may change its sizes. Only the first iteration of a Loop may change its rank, and that iteration must then run. |
| Sequences | One may hold tensors of different ranks, but is then read only where the items and the position are known when compiling. Inserting at the end and erasing at either end take constant time. |
| Regular expressions | RE2's syntax, in time linear in the text. `\\p` takes general categories such as `\\p{{Lu}}`, but not scripts such as `\\p{{Greek}}`. |
| Cast to strings | Floats are written without an exponent, in the fewest digits that read back as the same number. |
| Trees | Features and thresholds are compared exactly, whatever their precisions, and weights are summed in float64. Integer features become float64. |
| Linear models and SVMs | They compute in float32, like their weights and outputs. |
"""  # noqa: E501


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def reaches_host(function: Any) -> bool:
    """Whether an operator's function, or anything of the compiler's that it names, builds a host instruction."""
    seen, pending = {apply_operator, Cast} - {function}, [function]  # other operators cast numbers only
    while pending:
        current = pending.pop()
        current = current.implementation if isinstance(current, Primitive) else current
        if inspect.isfunction(current) and current.__module__.startswith("bbrt.compiler") and current not in seen:
            seen.add(current)
            pending += [current.__globals__.get(name) for name in _names_in(current.__code__)]
    return host in seen


def _wrapped(names: list[str]) -> str:
    return textwrap.fill(", ".join(names), 120) + "\n"


def _section(domain: str) -> list[str]:
    cut = roles.OPERATORS if domain == roles.DOMAIN else ()  # `partition` takes these out, so they never run
    registered = {name: each for (home, name), each in operators().items() if home == domain and name not in cut}
    schemas = onnx.defs.get_all_schemas_with_history()
    specified = {each.name for each in schemas if each.domain == domain and each.since_version <= OPSETS.get(domain, 0)}
    native, hosted, missing = [], [], []
    for name in sorted(specified | registered.keys(), key=str.lower):
        if name in registered:
            (hosted if reaches_host(registered[name].function) else native).append(name)
        elif has_function_body(Operation(domain, name, OPSETS[domain])):
            native.append(f"{name}†")
        else:
            missing.append(name)
    lines = [f"## {domain or 'The default domain'}\n", _wrapped(native)]
    if hosted:
        rows = [f"| {name} | {SOMETIMES_HOST.get(name, 'always')} |" for name in hosted]
        lines.append("\n".join(["| Operator | Host |", "|---|---|", *rows, ""]))
    return lines + ([f"Not supported: {_wrapped(missing)}"] if missing else [])


def page() -> str:
    domains = sorted({domain for domain, _ in operators()} | OPSETS.keys())
    return "\n".join([INTRODUCTION, *(part for domain in domains for part in _section(domain))])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
