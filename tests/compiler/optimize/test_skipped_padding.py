import numpy as np
import pytest
from encoders import FEEDS, HEADS, MASKS, PADDED, encoder, feed_of, flat_product, int8_product
from support import assert_close, check, kernels_of, normal, parse, peer

import bbrt
from bbrt.cli import main

UNREAD = ("first", "mean", "max", "product", "last_real")


def skips(compiled):
    return "lengths.seen" in kernels_of(compiled)


def is_looked_up(compiled, mask):
    """For each token, whether the model reads it: an id that is out of range is then an error."""
    found = np.zeros(np.shape(mask), bool)
    for place in np.ndindex(found.shape):
        feed = feed_of(mask)
        feed["input_ids"][place] = 1000
        try:
            compiled.run(feed)
        except bbrt.RunError:
            found[place] = True
    return found.astype(int).tolist()


@pytest.mark.parametrize("head", HEADS)
def test_padding_is_skipped_by_default_only_where_nothing_reads_it(head):
    feeds = FEEDS[:5] + FEEDS[6:] if head == "last_real" else FEEDS
    assert skips(check(encoder(head), *feeds)) == (head in UNREAD)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("head", ["first", "mean"])
def test_kinds_of_mask(head, mask):
    assert skips(check(encoder(head, mask), *FEEDS, tolerance=1e-3 if mask == "10000" else 1e-5))  # its sums round


@pytest.mark.parametrize(
    "model",
    [
        encoder("mean", product=flat_product),
        encoder("first", product=flat_product),
        encoder("mean", ids="4, 60", mask_axes="4, 60"),
        encoder("mean", ids="?, ?", mask_axes="?, ?"),
    ],
)
def test_other_shapes(model):
    assert skips(check(model, *FEEDS[:4]))


def test_empty_batches():
    compiled = bbrt.compile(encoder(), skip_padding=True)
    for shape in [(0, 5), (2, 0)]:
        assert compiled.run(feed_of(np.ones(shape)))["y"].shape == (*shape, 16)


def test_which_tokens_are_computed():
    mask = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0]]
    expected = [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 1]]
    for kind in ("lowest", "10000", "pairs"):
        assert is_looked_up(bbrt.compile(encoder("mean", kind)), mask[:2]) == (
            expected[:2] if kind != "pairs" else [[1, 1, 0, 0], [1, 1, 1, 1]]  # the hole's query sees every key
        )
    assert is_looked_up(bbrt.compile(encoder("first")), mask) == expected
    assert is_looked_up(bbrt.compile(encoder(), skip_padding=True), mask) == expected
    assert is_looked_up(bbrt.compile(encoder("first", "soft")), mask[:1]) == [[1, 1, 1, 1]]


def test_one_sequences_nan_stays_in_it():
    model, feed = encoder("mean"), feed_of([[1, 0, 0], [1, 1, 1]])
    table = next(each for each in model.graph.initializer if each.name == "table")
    table.raw_data = np.full(16, np.nan, np.float32).tobytes() + table.raw_data[64:]
    feed["input_ids"] = np.array([[1, 2, 3], [0, 0, 0]])
    assert np.isnan(bbrt.compile(model).run(feed)["y"]).any(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("axes", ["b, s", "?, ?"])
def test_the_option_gives_zeros(axes, optimize):
    model = encoder(ids=axes, mask_axes=axes)
    compiled = bbrt.compile(model, skip_padding=True, optimize=optimize)
    assert skips(compiled) == optimize
    for feed in [*FEEDS, FEEDS[0] | {"attention_mask": FEEDS[0]["attention_mask"][:1]}]:
        found, is_real = compiled.run(feed)["y"], feed["attention_mask"][..., None] != 0
        assert_close(found, peer(model, feed)[0] * is_real)
        assert not (found * ~is_real).any()


def test_the_option_finds_a_mask_of_another_name():
    model = encoder()
    model.graph.input[1].name = model.graph.node[0].input[0] = "m"
    found = bbrt.compile(model, skip_padding=True).run({"input_ids": FEEDS[0]["input_ids"], "m": PADDED.astype(int)})
    assert_close(found["y"], peer(encoder(), FEEDS[0])[0] * PADDED[..., None])


def test_a_decoders_mask_begins_with_its_past():
    model = parse("(int64[b, new] input_ids, int64[b, all] attention_mask) => (y) { y = Neg(input_ids) }")
    feed = {"input_ids": np.array([[5, 6]]), "attention_mask": np.array([[0, 1, 1, 0]])}
    assert bbrt.compile(model, skip_padding=True).run(feed)["y"].tolist() == [[-5, 0]]


def test_the_option_leaves_other_outputs_and_models_alone():
    found = bbrt.compile(encoder("unmasked"), skip_padding=True).run(FEEDS[0])["y"]
    assert_close(found, peer(encoder("unmasked"), FEEDS[0])[0])
    square = encoder("first", ids="2, 16", mask_axes="2, 16")
    feed = feed_of(PADDED[:2, :16])
    assert_close(bbrt.compile(square, skip_padding=True).run(feed)["y"], peer(square, feed)[0])
    model, x = parse("(float[b, s] x) => (y) { y = Neg(x) }"), normal(2, 3)
    assert_close(bbrt.compile(model, skip_padding=True).run({"x": x})["y"], -x)


def test_a_dynamic_range_sees_padding_unless_the_option_is_given():
    assert not skips(bbrt.compile(encoder("mean", product=int8_product)))
    model = encoder(product=int8_product)
    found = bbrt.compile(model, skip_padding=True).run(feed_of([[1] * 5 + [0] * 9]))["y"]
    assert_close(found[:, :5], bbrt.compile(model).run(feed_of([[1] * 5]))["y"])


def test_results_are_the_same_at_any_thread_count():
    feed = feed_of(np.arange(300) < np.arange(10, 300, 40)[:, None])
    one, many = (bbrt.compile(encoder("mean"), threads=threads).run(feed)["y"] for threads in (1, 7))
    np.testing.assert_array_equal(one, many)


def test_the_option_is_saved_and_keys_the_cache(tmp_path):
    source, saved = tmp_path / "encoder.onnx", tmp_path / "encoder.bbrt"
    source.write_bytes(encoder().SerializeToString())
    assert [skips(bbrt.load(source, skip_padding=each)) for each in (None, True, False)] == [False, True, False]
    main(["compile", str(source), "--skip-padding"])
    assert skips(bbrt.load(saved)) and skips(bbrt.compile(saved)) and not skips(bbrt.load(saved, skip_padding=False))
    with pytest.raises(bbrt.InputError, match="skip_padding must be True or False"):
        bbrt.load(source, skip_padding="yes")
