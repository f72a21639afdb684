"""Vision networks with seeded weights, and the work on a video frame that comes before them."""

import math
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from benchmarks.feeds import Feed
from benchmarks.graphs import parse
from benchmarks.sources import cached

FRAME = "uint8[1,1080,1920,3] frame"
LAST = np.iinfo(np.int64).max


class Network:
    """Writes a graph node by node, as PyTorch's exporter would. Each method returns the name of its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, ArrayLike] = {}
        self.generator = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str | ArrayLike, **attributes: object) -> str:
        """An input is a name, or the value of a constant."""
        names = []
        for value in inputs:
            if isinstance(value, str):
                names.append(value)
            else:
                names.append(f"constant{len(self.constants)}")
                self.constants[names[-1]] = np.float32(value) if isinstance(value, float) else value
        settings = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
        result = f"value{len(self.lines)}"
        self.lines.append(f"{result} = {operator} {f'<{settings}>' if settings else ''} ({', '.join(names)})")
        return result

    def weights(self, *shape: int, fan_in: float) -> np.ndarray:
        return self.generator.standard_normal(shape, dtype=np.float32) * fan_in**-0.5

    def bias(self, size: int) -> np.ndarray:
        return self.weights(size, fan_in=100)

    def convolve(
        self, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, axes: int = 2
    ) -> str:
        shape = inputs // groups, *[size] * axes
        weights = self.weights(outputs, *shape, fan_in=math.prod(shape) / 1.5)  # the gain makes up for activations
        pads = [size // 2 if size % 2 else 0] * 2 * axes
        return self.node("Conv", x, weights, self.bias(outputs), strides=[stride] * axes, pads=pads, group=groups)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.node(
            "Add", self.node("MatMul", x, self.weights(inputs, outputs, fan_in=inputs)), self.bias(outputs)
        )

    def silu(self, x: str) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def join(self, *parts: str, axis: int = 1) -> str:
        return self.node("Concat", *parts, axis=axis)

    def halves(self, x: str, size: int) -> list[str]:
        return [self.node("Slice", x, [start], [start + size], [1]) for start in (0, size)]

    def save(self, inputs: str, path: Path) -> None:
        onnx.save(parse(inputs, "\n".join(self.lines), self.constants), path)


def _detect(network: Network, pixels: str) -> None:
    """YOLOv8n's layers on 640 x 640 pixels, giving a box and 80 scores at each of 8,400 places."""

    def layer(x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> str:
        return network.silu(network.convolve(x, inputs, outputs, size, stride))

    def stage(x: str, inputs: int, outputs: int, depth: int = 1, shortcut: bool = False) -> str:
        half = outputs // 2
        parts = network.halves(layer(x, inputs, outputs), half)
        for _ in range(depth):
            y = layer(layer(parts[-1], half, half, 3), half, half, 3)
            parts.append(network.node("Add", parts[-1], y) if shortcut else y)
        return layer(network.join(*parts), half * len(parts), outputs)

    def doubled(x: str) -> str:
        scales = np.array([1, 1, 2, 2], np.float32)
        return network.node("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    levels = [layer(pixels, 3, 16, 3, 2)]
    for width, depth in (32, 1), (64, 2), (128, 2), (256, 1):
        levels.append(stage(layer(levels[-1], width // 2, width, 3, 2), width, width, depth, shortcut=True))
    pools = [layer(levels[4], 256, 128)]
    for _ in range(3):
        pools.append(network.node("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = layer(network.join(*pools), 512, 256)
    middle = stage(network.join(doubled(top), levels[3]), 384, 128)
    fine = stage(network.join(doubled(middle), levels[2]), 192, 64)
    medium = stage(network.join(layer(fine, 64, 64, 3, 2), middle), 192, 128)
    coarse = stage(network.join(layer(medium, 128, 128, 3, 2), top), 384, 256)

    def head(x: str, inputs: int, width: int) -> str:
        y = network.convolve(layer(layer(x, inputs, width, 3), width, width, 3), width, width)
        return network.node("Reshape", y, [1, width, -1])

    sides, scores = (
        network.join(head(fine, 64, width), head(medium, 128, width), head(coarse, 256, width), axis=2)
        for width in (64, 80)
    )
    bins = network.node("Transpose", network.node("Reshape", sides, [1, 4, 16, -1]), perm=[0, 2, 1, 3])
    steps = np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)
    boxes = network.node("Conv", network.node("Softmax", bins, axis=1), steps)
    network.join(network.node("Reshape", boxes, [1, 4, -1]), network.node("Sigmoid", scores))


@cached
def detector(path: Path) -> None:
    network = Network()
    _detect(network, "pixel_values")
    network.save("float[1,3,640,640] pixel_values", path)


@cached
def separable(path: Path) -> None:
    """MobileNetV1."""
    network, inputs = Network(), 32
    x = network.node("Relu", network.convolve("pixel_values", 3, inputs, 3, 2))
    for outputs in 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024:
        x = network.node("Relu", network.convolve(x, inputs, inputs, 3, 2 if outputs > inputs > 32 else 1, inputs))
        x, inputs = network.node("Relu", network.convolve(x, inputs, outputs)), outputs
    network.linear(network.node("Flatten", network.node("GlobalAveragePool", x)), inputs, 1000)
    network.save("float[1,3,224,224] pixel_values", path)


@cached
def excited(path: Path) -> None:
    """EfficientNet-B0: depthwise windows of 3 and 5, SiLU, and squeeze-and-excitation."""
    network, inputs = Network(), 32
    x = network.silu(network.convolve("pixel_values", 3, inputs, 3, 2))
    stages = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4), (320, 3, 1, 1)
    for outputs, size, stride, depth in stages:
        for block in range(depth):
            y, wide = x, inputs
            if outputs > 16:
                wide = 6 * inputs
                y = network.silu(network.convolve(x, inputs, wide))
            y = network.silu(network.convolve(y, wide, wide, size, 1 if block else stride, wide))
            squeezed = network.silu(network.convolve(network.node("GlobalAveragePool", y), wide, inputs // 4))
            gate = network.node("Sigmoid", network.convolve(squeezed, inputs // 4, wide))
            y = network.convolve(network.node("Mul", y, gate), wide, outputs)
            x, inputs = network.node("Add", x, y) if block else y, outputs
    pooled = network.node("GlobalAveragePool", network.silu(network.convolve(x, inputs, 1280)))
    network.linear(network.node("Flatten", pooled), 1280, 1000)
    network.save("float[1,3,224,224] pixel_values", path)


@cached
def patch_detector(path: Path) -> None:
    """YOLOS-tiny: a vision transformer over 1,000 patches and 100 tokens that become boxes."""
    network, width = Network(), 192

    def normalized(x: str) -> str:
        return network.node("LayerNormalization", x, 1 + network.bias(width), network.bias(width))

    def heads(x: str, order: list[int]) -> str:
        parted = network.node("Reshape", network.linear(x, width, width), [1, -1, 3, 64])
        return network.node("Transpose", parted, perm=order)

    patches = network.node("Reshape", network.convolve("pixel_values", 3, width, 16, 16), [1, width, -1])
    tokens = network.node("Transpose", patches, perm=[0, 2, 1])
    x = network.node("Concat", tokens, network.weights(1, 100, width, fan_in=1), axis=1)
    for _ in range(12):
        y = normalized(x)
        scores = network.node("Div", network.node("MatMul", heads(y, [0, 2, 1, 3]), heads(y, [0, 2, 3, 1])), 8.0)
        y = network.node("MatMul", network.node("Softmax", scores), heads(y, [0, 2, 1, 3]))
        y = network.node("Reshape", network.node("Transpose", y, perm=[0, 2, 1, 3]), [1, -1, width])
        x = network.node("Add", x, network.linear(y, width, width))
        y = network.linear(normalized(x), width, 4 * width)
        gate = network.node("Add", network.node("Erf", network.node("Div", y, math.sqrt(2))), 1.0)
        y = network.node("Mul", network.node("Mul", y, gate), 0.5)
        x = network.node("Add", x, network.linear(y, 4 * width, width))
    network.linear(network.node("Slice", normalized(x), [-100], [LAST], [1]), width, 96)
    network.save("float[1,3,400,640] pixel_values", path)


@cached
def unet_3d(path: Path) -> None:
    network = Network()

    def block(x: str, inputs: int, outputs: int) -> str:
        x = network.node("Relu", network.convolve(x, inputs, outputs, 3, axes=3))
        return network.node("Relu", network.convolve(x, outputs, outputs, 3, axes=3))

    levels = [block("volume", 1, 8)]
    for width in 16, 32:
        pooled = network.node("MaxPool", levels[-1], kernel_shape=[2] * 3, strides=[2] * 3)
        levels.append(block(pooled, width // 2, width))
    x = levels.pop()
    for width in 16, 8:
        weights = network.weights(2 * width, width, 2, 2, 2, fan_in=2 * width)
        x = network.node("ConvTranspose", x, weights, network.bias(width), strides=[2] * 3)
        x = block(network.join(levels.pop(), x), 2 * width, width)
    network.convolve(x, 8, 2, axes=3)
    network.save("float[1,1,48,48,48] volume", path)


def frame() -> list[Feed]:
    return [{"frame": np.random.default_rng(0).integers(0, 256, (1, 1080, 1920, 3), dtype=np.uint8)}]


def _reverse_channels(network: Network, x: str) -> str:
    return network.node("Slice", x, [-1], [-LAST], [3], [-1])


def _shrink(network: Network, x: str) -> str:
    return network.node("Resize", x, "", "", [1, 360, 640, 3], mode="linear")


def _letterbox(network: Network) -> str:
    """From a BGR frame to what the detector takes."""
    small = _shrink(network, _reverse_channels(network, "frame"))
    padded = network.node("Pad", small, [0, 140, 0, 0] * 2, np.uint8(114))
    scaled = network.node("Div", network.node("Cast", padded, to=onnx.TensorProto.FLOAT), 255.0)
    return network.node("Transpose", scaled, perm=[0, 3, 1, 2])


@cached
def reverse_channels(path: Path) -> None:
    network = Network()
    _reverse_channels(network, "frame")
    network.save(FRAME, path)


@cached
def resize_frame(path: Path) -> None:
    network = Network()
    _shrink(network, "frame")
    network.save(FRAME, path)


@cached
def letterbox(path: Path) -> None:
    network = Network()
    _letterbox(network)
    network.save(FRAME, path)


@cached
def frame_detector(path: Path) -> None:
    network = Network()
    _detect(network, _letterbox(network))
    network.save(FRAME, path)


@cached
def warp(path: Path) -> None:
    onnx.save(parse("float[1,3,480,640] x, float[1,480,640,2] grid", "y = GridSample(x, grid)"), path)


def turned_image() -> list[Feed]:
    """An image, and a grid that turns it by about ten degrees."""
    places = np.stack(np.meshgrid(np.linspace(-1, 1, 640), np.linspace(-1, 1, 480)), axis=-1)
    grid = (places @ np.array([[0.98, -0.17], [0.17, 0.98]])).astype(np.float32)[None]
    return [{"x": np.random.default_rng(0).random((1, 3, 480, 640), dtype=np.float32), "grid": grid}]
