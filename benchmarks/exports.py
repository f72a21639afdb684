"""The benchmark models that are exported from PyTorch, with open shapes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import feeds
from benchmarks.sources import cached

IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
TOKEN_AXES = {0: "batch", 1: "length"}


def export(
    path: Path,
    network: Any,
    forward: Callable[..., Any],
    example: feeds.Feeds,
    open_axes: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
    dynamo: bool = False,
) -> None:
    """Export `forward(*inputs)`, which computes with the weights of `network`.

    The default is the tracing exporter, which wrote most of the models in circulation.
    """
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *inputs: torch.Tensor) -> Any:
            return forward(*inputs)

    feed = example()[0]
    arguments = tuple(torch.from_numpy(value) for value in feed.values())
    options: dict[str, Any] = {"dynamic_axes": open_axes, "opset_version": 17}
    if dynamo:
        shapes = tuple(dict.fromkeys(open_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in feed)
        options = {"dynamic_shapes": {"inputs": shapes}, "external_data": False}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(), arguments, path, input_names=list(feed), output_names=outputs, dynamo=dynamo, **options
        )


def _export_image_classifier(path: Path, network: Any) -> None:
    example = feeds.images(1, 224, 224)
    axes = {"pixel_values": IMAGE_AXES, "logits": {0: "batch"}}
    export(path, network, lambda pixels: network(pixels).logits, example, axes, ["logits"])


def _export_untrained_image_classifier(path: Path, build: Callable[[], Any]) -> None:
    """Random weights, with batch statistics fitted so that activations neither vanish nor explode."""
    import torch

    torch.manual_seed(0)
    network = build().train()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # Equal biases would be merged by the exporter, which no trained model allows.
            torch.nn.init.normal_(module.bias, mean=0.5, std=0.1)
    with torch.no_grad():
        network(torch.randn(4, 3, 224, 224))
    _export_image_classifier(path, network)


def _export_text_classifier(path: Path, cell: str) -> None:
    import torch

    torch.manual_seed(0)
    embed = torch.nn.Embedding(30_522, 128)
    recur = getattr(torch.nn, cell)(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    classify = torch.nn.Linear(512, 5)
    export(
        path,
        torch.nn.ModuleList([embed, recur, classify]),
        lambda identifiers: classify(recur(embed(identifiers))[0].mean(dim=1)),
        feeds.tokens(1, [16], mask=False),
        {"input_ids": TOKEN_AXES, "logits": {0: "batch"}},
        ["logits"],
    )


@cached
def resnet50(path: Path) -> None:
    from transformers import ResNetForImageClassification

    _export_image_classifier(path, ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))


@cached
def distilgpt2(path: Path) -> None:
    from transformers import DynamicCache, GPT2LMHeadModel

    network = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

    def step(identifiers: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            # Start the layer, then set it outright: appending would export a Concat with an empty tensor.
            cache.update(keys, values, index)
            layer: Any = cache.layers[index]
            layer.keys, layer.values = keys, values
        logits = network(identifiers, past_key_values=cache, use_cache=True).logits
        layers: list[Any] = cache.layers
        return logits, *(part for layer in layers for part in (layer.keys, layer.values))

    present = feeds.cache_names("present")
    axes = {"input_ids": TOKEN_AXES, "logits": TOKEN_AXES}
    axes |= {name: {0: "batch", 2: "past"} for name in feeds.cache_names("past")}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    # Several new tokens, or the trace would leave out the causal mask.
    export(path, network, step, feeds.decoding(3, [5]), axes, ["logits", *present])


@cached
def lstm_text(path: Path) -> None:
    _export_text_classifier(path, "LSTM")


@cached
def gru_text(path: Path) -> None:
    _export_text_classifier(path, "GRU")


@cached
def dinov2(path: Path) -> None:
    from transformers import Dinov2Model

    network = Dinov2Model.from_pretrained("facebook/dinov2-small")
    example = feeds.images(1, 224, 224)
    axes = {"pixel_values": IMAGE_AXES, "hidden": TOKEN_AXES}
    export(path, network, lambda pixels: network(pixels).last_hidden_state, example, axes, ["hidden"])


@cached
def whisper_encoder(path: Path) -> None:
    from transformers import WhisperModel

    network = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    example = feeds.normal(input_features=(1, 80, 3000))
    axes = {"input_features": {0: "batch"}, "hidden": {0: "batch"}}
    export(path, network, lambda features: network(features).last_hidden_state, example, axes, ["hidden"])


@cached
def distilbert(path: Path) -> None:
    from transformers import DistilBertModel

    network = DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased")
    export(
        path,
        network,
        lambda identifiers, mask: network(identifiers, attention_mask=mask).last_hidden_state,
        feeds.tokens(2, [16]),
        dict.fromkeys(["input_ids", "attention_mask", "hidden"], TOKEN_AXES),
        ["hidden"],
    )


@cached
def mobilenet_v2(path: Path) -> None:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    configuration = MobileNetV2Config.from_dict({"num_labels": 1000, "tf_padding": False})
    _export_untrained_image_classifier(path, lambda: MobileNetV2ForImageClassification(configuration))


@cached
def resnet18(path: Path) -> None:
    from transformers import ResNetConfig, ResNetForImageClassification

    configuration = ResNetConfig.from_dict(
        {"num_labels": 1000, "layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    )
    _export_untrained_image_classifier(path, lambda: ResNetForImageClassification(configuration))
