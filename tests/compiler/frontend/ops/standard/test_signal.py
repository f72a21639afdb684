"""Signal operators, Det, ImageDecoder and the optimisers."""

import io
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image
from support import check, kernels_of, normal, single

import bbrt


def check_reference(model, feed, **keywords):
    check(model, feed, expected=ReferenceEvaluator(model).run(None, feed), **keywords)


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize(
    ("length", "axis", "constants"), [(None, None, []), (4, 1, [1, 2]), (9, -3, []), (None, 0, [])]
)
def test_dft(parts, inverse, onesided, length, axis, constants):
    inputs = [normal(3, 6, 5, parts, dtype="d"), *([] if axis is None else [length, axis])]
    model, feed = single("DFT", inputs, constants, inverse=inverse, onesided=onesided, open_axes=True)
    check_reference(model, feed, tolerance=1e-14)


def test_dft_before_its_axis_was_an_input():
    check(*single("DFT", [normal(2, 8, 4, 1)], opset=17))


@pytest.mark.parametrize(("window", "length"), [(normal(8), None), (None, 7), (normal(8), 8), (None, None)])
@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
@pytest.mark.parametrize("constants", [[], [1, 3], [1, 2, 3]])
def test_stft(window, length, parts, onesided, constants):
    inputs = [normal(2, 30, parts), 4, window, length]
    check_reference(*single("STFT", inputs, constants, onesided=onesided, open_axes=not constants))


@pytest.mark.parametrize(("length", "is_hosted"), [(20, False), (100, True)])
def test_stft_keeps_faint_bins(length, is_hosted):
    signal, window = 1 + 1e-6 * normal(2, 500, 1), np.hanning(length + 1)[:-1].astype("f")
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0].astype("d"), length, axis=1)[:, ::5]
    model, feed = single("STFT", [signal, 5, window], [1, 2])
    compiled = bbrt.compile(model, shapes={"x0": [None, None, 1]})
    np.testing.assert_allclose(compiled(feed["x0"]) @ [1, 1j], np.fft.rfft(frames * window), rtol=1e-4)
    assert ("host" in kernels_of(compiled)) == is_hosted


@pytest.mark.parametrize("operator", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(operator, periodic):
    check(*single(operator, [np.int32(11)], periodic=periodic))


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (40, 400), (80, 511)])
def test_mel_weights(bands, length):
    check(*single("MelWeightMatrix", [bands, length, 16000, np.float32(20), np.float32(7600)]))


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_det(dtype):
    x = np.array([[[1, 2], [3, 4]], [[0, 1], [0, 2]]], dtype)
    check(*single("Det", [x], open_axes=True), expected=[np.array([-2, 0], dtype)])


def encoded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def test_image_decoder():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    check(*single("ImageDecoder", [encoded(pixels)], pixel_format="BGR"), expected=[pixels[..., ::-1]])
    check(*single("ImageDecoder", [encoded(pixels[..., 0])], pixel_format="Grayscale"), expected=[pixels[..., :1]])
    for damaged in (encoded(pixels)[:200], pixels.ravel()):
        check(*single("ImageDecoder", [damaged]), expected=[pixels[:0, :0]])


def test_image_decoder_asks_for_pillow(monkeypatch):
    model, feed = single("ImageDecoder", [np.zeros(4, np.uint8)])
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(bbrt.RunError, match="needs Pillow"):
        bbrt.compile(model).run(feed)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("operator", "states", "attributes"),
    [
        ("Adagrad", 1, {"decay_factor": 0.1}),
        ("Adam", 2, {"norm_coefficient_post": 0.02}),
        ("Momentum", 1, {"alpha": 0.9, "beta": 0.5, "mode": "standard"}),
        ("Momentum", 1, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_optimisers(steps, operator, states, attributes):
    tensors = [abs(normal(*shape, seed=seed)) for seed in range(2 + states) for shape in [(3,), (2, 2)]]
    domain, inputs = "ai.onnx.preview.training", [np.float32(0.1), steps, *tensors]
    model, feed = single(operator, inputs, outputs=2 + 2 * states, domain=domain, norm_coefficient=0.01, **attributes)
    model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    check_reference(model, feed)


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("DFT", [normal(2, 4, 3)], "must be 1 or 2"),
        ("DFT", [normal(2, 4, 1), 0], "must be positive"),
        ("DFT", [normal(2, 4, 1), None, -1], "not a signal axis"),
        ("STFT", [normal(1, 4, 1), 0], "frame_step must be positive"),
        ("STFT", [normal(1, 4, 1), 1, None, 5], "does not fit"),
        ("MelWeightMatrix", [8, 16, 100, np.float32(0), np.float32(4000)], "over half of the sample rate"),
        ("Det", [normal(2, 3)], "rows and columns"),
    ],
)
def test_mistakes_are_named(operator, inputs, message):
    model, feed = single(operator, inputs)
    with pytest.raises(bbrt.Error, match=message):
        bbrt.compile(model).run(feed)
