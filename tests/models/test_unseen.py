"""Architectures that no rewrite or kernel was written for, from both of PyTorch's exporters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from support import peer

import bbrt
from benchmarks import feeds
from benchmarks.exports import IMAGE_AXES, TOKEN_AXES, export
from benchmarks.sources import cached, from_hub

pytestmark = pytest.mark.models

SMALL_ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 100}
BATCH_AXIS = {0: "batch"}


class Architecture(NamedTuple):
    build: Callable  # from the transformers package to a network and the function of it to export
    open_axes: dict
    outputs: list
    feeds: list  # the first is the exporter's example, in which no open axis may be 1


def pictures(*shapes):
    return [feeds.images(*shape)()[0] for shape in shapes]


def identifiers(batch, length):
    return feeds.tokens(batch, [length], mask=False)()[0]["input_ids"]


def vit(transformers):
    config = transformers.ViTConfig(image_size=64, patch_size=8, num_labels=10, **SMALL_ENCODER)
    network = transformers.ViTForImageClassification(config)
    return network, lambda pixels: network(pixels, interpolate_pos_encoding=True).logits


def swin(transformers):
    config = transformers.SwinConfig(image_size=64, embed_dim=24, depths=[2, 2], num_heads=[2, 4], window_size=4)
    network = transformers.SwinModel(config)
    return network, lambda pixels: network(pixels).last_hidden_state


def whisper_encoder(transformers):
    network = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return network, lambda features: network(features).last_hidden_state


def whisper_decoder(transformers):
    network = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").decoder

    def decode(tokens, heard):
        # Without a mask, transformers looks for packed sequences with an operator that tracing cannot export.
        hidden = network(tokens, attention_mask=tokens >= 0, encoder_hidden_states=heard, use_cache=False)[0]
        return hidden @ network.embed_tokens.weight.T

    return network, decode


def t5(transformers):
    network = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    return network, lambda source, mask, target: network(source, mask, target, use_cache=False).logits


def translation(batch, length, written):
    mask = np.arange(length) <= np.linspace(length, length // 2, batch)[:, None]
    return {"source": identifiers(batch, length), "mask": mask.astype(np.int64), "target": identifiers(batch, written)}


def detr(transformers):
    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1, 2, 1, 1], out_features=["stage4"]
    )
    layers = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 100, "decoder_ffn_dim": 100}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=64, num_queries=11, init_std=0.1, **layers)
    network = transformers.DetrForObjectDetection(config)
    return network, lambda pixels: network(pixels)[:2]


def vits(transformers):
    """Without noise, so that runtimes can be compared. The speech's length still depends on the text."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "ffn_dim": 64, "flow_size": 32, "upsample_initial_channel": 64}
    config = transformers.VitsConfig(vocab_size=30_000, noise_scale=0.0, noise_scale_duration=0.0, **sizes)
    network = transformers.VitsModel(config)
    return network, lambda tokens: network(tokens).waveform


ARCHITECTURES = [
    Architecture(vit, {"pixel_values": IMAGE_AXES}, ["logits"], pictures((2, 48, 80), (1, 64, 64), (3, 104, 56))),
    Architecture(swin, {"pixel_values": BATCH_AXIS}, ["hidden"], pictures((2, 64, 64), (1, 64, 64), (5, 64, 64))),
    Architecture(
        whisper_encoder,
        {"features": BATCH_AXIS},
        ["hidden"],
        [feeds.normal(features=(batch, 80, 3000))()[0] for batch in (2, 1)],
    ),
    Architecture(
        whisper_decoder,
        {"tokens": TOKEN_AXES, "heard": {0: "batch", 1: "frames"}},
        ["logits"],
        [
            {"tokens": identifiers(batch, length)} | feeds.normal(heard=(batch, frames, 384))()[0]
            for batch, length, frames in [(2, 5, 30), (1, 1, 1500), (3, 19, 77)]
        ],
    ),
    Architecture(
        t5,
        {"source": TOKEN_AXES, "mask": TOKEN_AXES, "target": {0: "batch", 1: "written"}},
        ["logits"],
        [translation(2, 9, 5), translation(1, 150, 1), translation(3, 37, 21)],
    ),
    Architecture(
        detr, {"pixel_values": IMAGE_AXES}, ["logits", "boxes"], pictures((2, 96, 128), (1, 224, 224), (3, 131, 173))
    ),
    Architecture(
        vits,
        {"tokens": TOKEN_AXES},
        ["speech"],
        [{"tokens": identifiers(*shape)} for shape in [(2, 9), (1, 31), (3, 6)]],
    ),
]


def exports():
    """Dynamo is much the slower exporter, so CI gives it only one network of images and one of text."""
    for architecture in ARCHITECTURES:
        name = architecture.build.__name__
        yield pytest.param(architecture, "tracing", id=f"{name}-tracing")
        marks = () if architecture.build in (vit, whisper_decoder) else pytest.mark.slow
        yield pytest.param(architecture, "dynamo", id=f"{name}-dynamo", marks=marks)


@pytest.mark.parametrize(("architecture", "exporter"), list(exports()))
def test_exported(architecture, exporter, check_model, monkeypatch):
    build, open_axes, outputs, all_feeds = architecture
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # its assertions on tensors cannot be exported

    def write(path):
        import torch
        import transformers

        torch.manual_seed(0)
        export(path, *build(transformers), lambda: all_feeds, open_axes, outputs, dynamo=exporter == "dynamo")

    check_model(cached(write, f"{build.__name__}_by_{exporter}")(), all_feeds)


@pytest.mark.slow
def test_kokoro(check_model, tmp_path):
    """Its vocoder takes the phase of bins that hold only rounding noise, so even ONNX Runtime's own optimisation levels
    give different waves. It is compared up to the pitch that drives the vocoder, and then from the same phases on.
    """
    path = from_hub("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")()
    [voice] = feeds.normal(style=(1, 256))()
    settings = {"style": 0.1 * voice["style"], "speed": np.ones(1, np.float32)}
    texts = [{"input_ids": identifiers(1, length) % 150} | settings for length in (5, 7, 12)]
    whole = bbrt.compile(path)
    assert not whole.program.host_calls
    assert all(np.isfinite(whole(**text)).all() for text in texts)

    model, spectra = onnx.load(path), "/decoder/decoder/generator/STFT_output_0"
    model.graph.output.add(name=spectra)
    texts = [text | {"spectra": peer(model, text)[1]} for text in texts]
    model.graph.output[1].name = "/encoder/F0_proj/Conv_output_0"
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectra", onnx.TensorProto.FLOAT, [1, None, 11, 2]))
    for node in model.graph.node:
        node.input[:] = ["spectra" if name == spectra else name for name in node.input]
    onnx.save(model, tmp_path / "kokoro.onnx")
    check_model(tmp_path / "kokoro.onnx", texts)
