"""Each family that onnxruntime-genai's builder makes, at toy size and with random weights, against ONNX Runtime."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai
import pytest
import tokenizers
import torch
import transformers
from support import assert_close, normal, session
from toy_decoders import Reference, feed_for

import bbrt

TOKENS = dict(vocab_size=128, bos_token_id=1, eos_token_id=2, pad_token_id=0)
SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
TEXT = dict(TOKENS, **SIZES, max_position_embeddings=64, initializer_range=0.1)
CONVOLVING = dict(TEXT, layer_types=["conv", "full_attention"])
EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64)
LINEAR = dict(
    TEXT,
    head_dim=64,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True
    ),
)
VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
LONG_ROPE = dict(type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
FAMILIES = {  # by transformers' class: the precision, and the configuration
    "LlamaForCausalLM": ("int4", TEXT),
    "Gemma2ForCausalLM": ("fp32", dict(TEXT, head_dim=16, sliding_window=4)),
    "Phi3ForCausalLM": ("fp32", dict(TEXT, original_max_position_embeddings=12, rope_parameters=LONG_ROPE)),
    "Lfm2ForCausalLM": ("fp32", dict(CONVOLVING, block_auto_adjust_ff_dim=False)),
    "Lfm2MoeForCausalLM": ("int4", dict(CONVOLVING, **EXPERTS, num_dense_layers=0)),
    "GptOssForCausalLM": (
        "fp32",
        dict(TEXT, head_dim=16, num_local_experts=4, num_experts_per_tok=2, sliding_window=4),
    ),
    "Qwen3_5ForConditionalGeneration": ("fp32", dict(text_config=LINEAR, vision_config=VISION)),
    "Qwen3_5MoeForConditionalGeneration": (
        "int4",
        dict(text_config=dict(LINEAR, **EXPERTS, shared_expert_intermediate_size=64), vision_config=VISION),
    ),
}
TURNS = [5, 1, 1, 1, 7, 1]  # tokens: a prompt, some steps, and a second turn

pytestmark = pytest.mark.models


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(onnxruntime_genai.__file__).with_name("models"))  # its imports are a script's
    builder = importlib.import_module("builder")

    def built(family, precision, settings):
        network, weights, folder = getattr(transformers, family), tmp_path / "weights", tmp_path / "built"
        torch.manual_seed(0)
        network(network.config_class(**settings)).save_pretrained(weights)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(weights)
        folder.mkdir()
        arguments = "", str(weights), str(folder), precision, "cpu", str(tmp_path / "cache")
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, []))
        return folder

    return built


def in_float32(path):
    """Two runtimes would round the activations of 4-bit products differently, so the file asks for no rounding."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(model, path)
    return model


def check_turns(model, constant, **sizes):
    """Each runtime carries its own cache."""
    peer, compiled = session(model), bbrt.compile(model)
    names, states = [port.name for port in peer.get_outputs()], [constant, constant]
    for past, count in zip(np.cumsum([0, *TURNS]), TURNS):
        feed = feed_for(peer, np.random.default_rng(past).integers(3, 100, count), past, **sizes)
        results = [dict(zip(names, peer.run(None, feed | states[0]))), compiled.run(feed | states[1])]
        assert_close(results[1]["logits"], results[0]["logits"], 1e-4)
        presents = {name: name.replace("past_key_values", "past").replace("past", "present") for name in feed}
        states = [constant | {name: each[out] for name, out in presents.items() if out in each} for each in results]


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, build):
    folder = build(family, *FAMILIES[family])
    model, head_size = in_float32(folder / "model.onnx"), 64 if "Qwen" in family else 16
    check_turns(model, {}, head_size=head_size)

    decoder, reference = bbrt.Decoder(folder), Reference(model, head_size=head_size)
    first = [3, 14, 15, 92, 65, 35, 89]
    second = [*first, *reference.greedy(first, 8), 79, 32, 38]
    prompts = [first, second, [*second[:14], 46], first[:2]]
    expected = [reference.greedy(prompt, 8) for prompt in prompts]
    assert [list(decoder.generate(prompt, 8, stop=[])) for prompt in prompts] == expected
    assert list(decoder.generate(prompts, 8, stop=[])) == np.transpose(expected).tolist()
    assert any(port.extends for port in decoder.model.outputs)


def test_whisper(build):
    sizes = dict(layers=2, attention_heads=4, ffn_dim=64)
    settings = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= dict(TOKENS, d_model=64, decoder_start_token_id=1, suppress_tokens=None, begin_suppress_tokens=None)
    folder = build("WhisperForConditionalGeneration", "fp32", settings)
    encoder, audio = onnx.load(folder / "encoder.onnx"), {"audio_features": normal(1, 80, 3000)}
    encoded = bbrt.compile(encoder).run(audio)
    for found, expected in zip(encoded.values(), session(encoder).run(None, audio), strict=True):
        assert_close(found, expected, 1e-4)
    crossed = {name.replace("present", "past"): value for name, value in encoded.items() if "cross" in name}
    check_turns(onnx.load(folder / "decoder.onnx"), crossed)
    with pytest.raises(bbrt.ModelError, match="text alone"):
        bbrt.Decoder(folder)
