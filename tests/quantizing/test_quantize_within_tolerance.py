import tracemalloc

import numpy as np
import onnx
import pytest
from support import kernels_of, normal, parse, with_constants

import bbrt
from bbrt.cli import main
from bbrt.quantizing.samples import relative_error


def text_model():
    graph = (
        "(int64[n] ids) => (y) { e = Gather(table, ids) h = Gemm<transB = 1>(e, w, b) r = Relu(h) y = MatMul(r, v) }"
    )
    return with_constants(parse(graph), table=normal(500, 256), w=normal(512, 256), b=normal(512), v=normal(512, 256))


def texts(count, start=0):
    return ({"ids": np.random.default_rng(seed).integers(0, 500, 9 + seed % 5)} for seed in range(start, start + count))


def rows(count, sizes=1):
    return ({"x": normal(20, 64, seed=seed) * sizes} for seed in range(count))


def product(weights):
    return with_constants(parse("(float[n, 64] x) => (y) { y = MatMul(x, w) }"), w=weights)


def worst_error(model, source, feeds):
    reference = bbrt.compile(source)
    return max(relative_error(model.run(feed)["y"], reference.run(feed)["y"]) for feed in feeds)


@pytest.mark.parametrize(("bits", "tolerance", "size"), [(8, 0.05, 0.3), (4, 0.2, 0.22)])
def test_the_file_is_small_and_compiles_again(bits, tolerance, size, tmp_path):
    source, path = text_model(), tmp_path / "model.bbrt"
    model = bbrt.quantize(source, texts(8), tolerance=tolerance, bits=bits)
    assert model.report.quantized == ["e", "h", "y"] and not model.report.kept
    assert model.report.error == worst_error(model, source, texts(8))
    assert 0 < worst_error(model, source, texts(8, start=100)) < tolerance
    model.save(path)
    assert path.stat().st_size < size * source.ByteSize()
    feed = next(texts(1))
    np.testing.assert_array_equal(bbrt.compile(path).run(feed)["y"], model.run(feed)["y"])


def test_convolutions_in_an_old_opset():
    graph = "(float[1, 3, 9, 9] x) => (y) { h = Conv(x, w) r = Relu(h) y = Conv<pads = [1, 1, 1, 1]>(r, v, b) }"
    source = with_constants(parse(graph, opset=11), w=normal(32, 3, 3, 3), v=normal(32, 32, 3, 3), b=normal(32))
    feeds = [{"x": normal(1, 3, 9, 9, seed=seed)} for seed in range(8)]
    model = bbrt.quantize(source, feeds)
    assert model.report.kept == {"h": "it would be no faster"} and "h: it would be no faster" in str(model.report)
    assert "low_precision.convolve_bytes" in kernels_of(model) and worst_error(model, source, feeds) < 0.05


def test_outliers_are_smoothed_into_the_weights():
    sizes = np.float32([100] + [1] * 63)
    source = product(normal(64, 64) / sizes[:, None])
    assert worst_error(bbrt.compile(source, precision="int8"), source, rows(8, sizes)) > 0.1
    assert bbrt.quantize(source, rows(8, sizes)).report.quantized == ["y"]


def test_only_the_layer_that_hurts_stays_in_float():
    graph = """(float[n, 64] x) => (y) {
        a = MatMul(x, w) b = MatMul(x, v) c = MatMul(x, u) s = Sin(b) t = Add(a, c) y = Add(t, s)
    }"""
    source = with_constants(parse(graph), w=normal(64, 64) / 8, v=normal(64, 64) * 9, u=normal(64, 64, seed=1) / 8)
    model = bbrt.quantize(source, rows(8))
    assert model.report.kept == {"b": "it adds too much error"} and worst_error(model, source, rows(8)) < 0.05


def test_a_metric_replaces_the_measure():
    source = product(normal(64, 64))
    model = bbrt.quantize(source, rows(8), metric=lambda got, expected: np.abs(got - expected).max())
    assert not model.report.quantized and worst_error(model, source, rows(8)) == 0


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        bbrt.quantize(product(normal(64, 64)), ({"x": normal(500, 64, seed=seed)} for seed in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8) + 1_000_000 > peak(64)  # whose feeds are 8 MB


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (list(rows(7)), {}, "at least 8 samples; found 7"),
        (next(rows(1)), {}, "list or generator of feeds"),
        ([*rows(3), {"x": normal(2, 5)}], {}, "sample 3 does not fit"),
        ([*rows(2), *rows(1, np.nan)], {}, "sample 2 has a NaN in 'x'"),
        (list(rows(8)), {"tolerance": -1}, "tolerance must"),
        (list(rows(8)), {"bits": 2}, "bits must"),
        (list(rows(8)), {"metric": "cosine"}, "metric must"),
        (list(rows(8)), {"metric": lambda got, expected: np.nan}, "with no layer quantised"),
    ],
)
def test_mistakes_are_named(samples, options, message):
    with pytest.raises(bbrt.InputError, match=message):
        bbrt.quantize(product(normal(64, 64)), samples, **options)


@pytest.mark.parametrize("shape", [(8, 64), (8, 5, 64)])
def test_the_command(shape, tmp_path, capsys):
    onnx.save(product(normal(64, 64)), tmp_path / "net.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(*shape))
    assert main(["quantize", str(tmp_path / "net.onnx"), "--samples", str(tmp_path / "inputs.npz")]) == 0
    assert "on 8 samples" in capsys.readouterr().out
    assert "low_precision.dense_bytes" in kernels_of(bbrt.load(tmp_path / "net.bbrt"))
