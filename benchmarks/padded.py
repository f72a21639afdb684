"""Sentences with padding, as tokenizers and embedding libraries give them to a model."""

from pathlib import Path

import numpy as np

from benchmarks import feeds, sources
from benchmarks.feeds import Feed
from benchmarks.sources import cached

# In arrival order. Padded to the longest, they hold 2.6 positions for each real token.
LENGTHS = (12, 25, 9, 17, 31, 14, 8, 22, 48, 11, 19, 27, 13, 7, 16, 35)
LENGTHS += (10, 21, 15, 29, 18, 6, 24, 12, 20, 9, 33, 14, 17, 11, 23, 15)
MINILM_WIDTH = 384


def _padded(lengths: tuple[int, ...], positions: int) -> list[Feed]:
    [feed] = feeds.tokens(len(lengths), [positions], types=True)()
    mask = (np.arange(positions) < np.array(lengths)[:, None]).astype(np.int64)
    return [feed | {"input_ids": feed["input_ids"] * mask, "attention_mask": mask}]


def sentences() -> list[Feed]:
    return _padded(LENGTHS, max(LENGTHS))


def query() -> list[Feed]:
    """chromadb pads every text to 256 tokens."""
    return _padded((12,), 256)


def without_padding(output: np.ndarray, feed: Feed) -> np.ndarray:
    """What `skip_padding` makes of a peer's hidden states."""
    return output * feed["attention_mask"][..., None].astype(output.dtype)


@cached
def minilm_classifier(path: Path) -> None:
    """MiniLM with a random head on its first token, as a reranker has."""
    import onnx

    model = onnx.load(sources.minilm())
    graph = model.graph
    weights = np.random.default_rng(0).standard_normal((MINILM_WIDTH, 2), np.float32)
    for name, array in {"head.token": np.array(0, np.int64), "head.weights": weights}.items():
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    graph.node.append(onnx.helper.make_node("Gather", [graph.output[0].name, "head.token"], ["head.first"], axis=1))
    graph.node.append(onnx.helper.make_node("MatMul", ["head.first", "head.weights"], ["logits"]))
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch_size", 2]))
    onnx.save(model, path)
