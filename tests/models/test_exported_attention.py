"""Small transformers from both of PyTorch's exporters, and after ONNX Runtime's optimizer."""

import numpy as np
import onnx
import pytest
from support import assert_close, check, kernels_of, peer

import bbrt

pytestmark = pytest.mark.models

SIZES = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
CONFIGURATIONS = {
    "bert": SIZES | {"intermediate_size": 96},
    "gpt2": SIZES,
    "llama": SIZES | {"intermediate_size": 96, "num_key_value_heads": 2},
    "gemma2": SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16},
    "t5": {"vocab_size": 50, "d_model": 64, "num_layers": 1, "num_heads": 4, "d_kv": 16, "d_ff": 96},
}


def feed(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": np.random.default_rng(0).integers(50, size=mask.shape), "attention_mask": mask}


def export(folder, name, implementation, dynamo, opset=18):
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            options = CONFIGURATIONS[name] | {"initializer_range": 0.1, "use_cache": False}
            config = transformers.AutoConfig.for_model(name, **options)
            network = transformers.AutoModel.from_config(config, attn_implementation=implementation)
            self.network = network.encoder if name == "t5" else network

        def forward(self, input_ids, attention_mask):
            return self.network(input_ids=input_ids, attention_mask=attention_mask)[0]

    torch.manual_seed(0)
    example = feed(2, 6)
    axes = {port: {0: "batch", 1: "length"} for port in example}
    torch.onnx.export(
        Encoder().eval(),
        tuple(map(torch.from_numpy, example.values())),
        folder / "model.onnx",
        input_names=list(example),
        opset_version=opset,
        dynamo=dynamo,
        **{"dynamic_shapes" if dynamo else "dynamic_axes": axes},
    )
    return onnx.load(folder / "model.onnx")


def check_tiled(model, batch=3):
    kernels = kernels_of(check(model, feed(1, 1), feed(batch, 21)))
    assert kernels.count("attention.softmax") == 1
    assert "normalize.softmax" not in kernels
    skipping, padded = bbrt.compile(model, skip_padding=True), feed(batch, 21)
    [found] = skipping.run(padded).values()
    assert_close(found, peer(model, padded)[0] * (padded["attention_mask"][..., None] != 0))
    assert "lengths.seen" in kernels_of(skipping)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, "eager") for name in CONFIGURATIONS), *((name, "sdpa") for name in ("bert", "gpt2", "llama"))],
)
def test_exported_attention_is_tiled(tmp_path, name, implementation, dynamo):
    check_tiled(export(tmp_path, name, implementation, dynamo))


def test_exported_attention_operator(tmp_path):
    model = export(tmp_path, "llama", "sdpa", dynamo=True, opset=23)
    assert "Attention" in {node.op_type for node in model.graph.node}
    check_tiled(model, batch=1)  # ONNX Runtime's RotaryEmbedding does not broadcast angles over a batch


@pytest.mark.parametrize(("name", "kind"), [("bert", "bert"), ("gpt2", "gpt2"), ("llama", "gpt2"), ("t5", "t5")])
def test_optimized_model(tmp_path, name, kind):
    from onnxruntime.transformers.optimizer import optimize_model

    export(tmp_path, name, "eager", dynamo=False, opset=17)
    model = optimize_model(str(tmp_path / "model.onnx"), kind, num_heads=4, hidden_size=64, opt_level=2)
    model.topological_sort()
    assert any(node.domain == "com.microsoft" for node in model.model.graph.node)
    check_tiled(model.model)
