"""Writes docs/operators.md from the registry: `python -m docs.generate_operators`."""

import textwrap
from pathlib import Path

import onnx

from bbrt.compiler.frontend.registry import operators
from bbrt.compiler.frontend.schemas import OPSETS, has_function_body
from bbrt.compiler.ir.graph import Operation
from bbrt.program import Program
from bbrt.roles import operators as roles

PAGE = Path(__file__).with_name("operators.md")
ALWAYS = "always"
UNLESS_FOLLOWED = "unless the items are known when compiling"
# When each operator calls Python. The conformance tests, and those of com.microsoft, hold every program to this.
HOST_CASES = {
    ALWAYS: "CastMap Det DFT DictVectorizer DynamicTimeWarping ImageDecoder Inverse MelWeightMatrix Optional "
    "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer Tokenizer Unique ZipMap",
    "on strings": "Cast CastLike MurmurHash3 OneHotEncoder",
    "on string keys": "CategoryMapper LabelEncoder",
    "on strings and complex numbers": "NonZero",
    "when it adds or multiplies complex numbers": "ScatterElements ScatterND",
    "on optionals": "OptionalGetElement OptionalHasElement",
    "once a call, with a seed": "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike",
    "when it is bound to a Python function": "Slot",
    "when the rank of a model's output depends on it": "If",
    "unless the signal is real, and its frames have a fixed step and a fixed length of up to 64": "STFT",
    UNLESS_FOLLOWED: "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert "
    "SequenceLength SequenceMap SplitToSequence",
}
HOST = {name: case for case, names in HOST_CASES.items() for name in names.split()}
# What ONNX Runtime runs on a CPU and bbrt refuses, by the reason. A test compares this with its kernel registry.
REFUSED = {
    "They hold a whole loop of generation. Export the decoder alone.": (
        "BeamSearch GreedySearch Sampling WhisperBeamSearch"
    ),
    "The onnxruntime-genai builder writes them, or their kind, only for a GPU.": (
        "GatedDeltaNet VarlenCausalConvWithState VarlenNGramHashMapping"
    ),
    "Its models also need MatMulPacked, which ONNX Runtime does not run on a CPU.": "GatherPacked",
    "MatMulNBits replaced it.": "MatMulFpQ4",
    "They serve single models, and the common converters do not write them.": (
        "AttnLSTM BifurcationDetector MaxpoolWithMask WordConvEmbedding"
    ),
    "It takes a sparse tensor.": "SparseToDenseMatMul",
}
BLOCKED_LAYOUT = """## com.microsoft.nchwc

Not supported. At `ORT_ENABLE_ALL`, ONNX Runtime saves convolutions with their weights ordered for the vectors of one
CPU, and the file does not say which. Use the model that it started from, or save at `ORT_ENABLE_EXTENDED`.
"""
INTRODUCTION = """# Operators

`python -m docs.generate_operators` writes this page from the registry. `bbrt check net.onnx` lists what a model uses
that is not supported.

A *host* operator calls Python, so it holds the GIL and costs microseconds; `explain()` shows it as `host`. The others
run on native kernels, or leave no instruction at all. One marked † is compiled from the function body in ONNX's schema.

## Conformance

bbrt passes 2,217 of the 2,228 node tests of onnx 1.24 (99.5%), and all 32 of its simple and light models, both directly
and after saving and loading. Of the other eleven, ten expect NumPy's random numbers, and one expects what the
specification does not say. `tests/conformance/remaining.toml` gives each with its reason, and
`scripts/test tests/conformance` runs them all.

## Limits and choices

| Subject | Behaviour |
|---|---|
| Ranks and sizes that only a run can tell | The model is [compiled in pieces](running.md#models-that-compile-as-they-run). For a sequence or an optional, `shapes=` gives the rank of the tensors inside. |
| If | An arm that does not suit what follows is an error only when it is taken. |
| Loop | As in ONNX Runtime, the body's condition stops it even where the node has no condition input. |
| Concat | As in ONNX Runtime, a part that is empty along the axis may have any other sizes. |
| Sequences | Inserting at the end and erasing at either end take constant time. |
| Regular expressions | RE2's syntax, in time linear in the text. `\\p` takes general categories such as `\\p{Lu}`, but not scripts such as `\\p{Greek}`. |
| float16 and bfloat16 | Arithmetic is in float32, with no rounding from one operator to the next. Values round at a Cast from another type, at the outputs of a model, a body or a piece, and in a sequence whose items only a run can tell. As in ONNX Runtime, arithmetic reads straight through a Cast that ends float32 work on float16 data. |
| QuantizeLinear | NaN becomes the lowest integer, as in ONNX Runtime. |
| Cast to strings | Floats are written without an exponent, in the fewest digits that read back as the same number. |
| Trees | Features and thresholds are compared exactly, whatever their precisions, and weights are summed in float64. Integer features become float64. |
| Linear models and SVMs | They compute in float32, like their weights and outputs. |
"""  # noqa: E501


def is_marked_truly(name: str, program: Program) -> bool:
    """Whether the page is right about a program that was compiled from one operator."""
    return name in HOST if program.host_calls else HOST.get(name) != ALWAYS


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
            (hosted if name in HOST else native).append(name)
        elif has_function_body(Operation(domain, name, OPSETS[domain])):
            native.append(f"{name}†")
        else:
            missing.append(name)
    lines = [f"## {domain or 'The default domain'}\n", _wrapped(native)]
    if hosted:
        rows = [f"| {name} | {HOST[name]} |" for name in hosted]
        lines.append("\n".join(["| Operator | Host |", "|---|---|", *rows, ""]))
    if missing:
        lines.append(f"Not supported: {_wrapped(missing)}")
    if domain == "com.microsoft":
        rows = [f"| {', '.join(names.split())} | {reason} |" for reason, names in REFUSED.items()]
        lines += ["\n".join(["| Not supported | Why |", "|---|---|", *rows, ""]), BLOCKED_LAYOUT]
    return lines


def page() -> str:
    domains = sorted({domain for domain, _ in operators()} | OPSETS.keys())
    return "\n".join([INTRODUCTION, *(part for domain in domains for part in _section(domain))])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
