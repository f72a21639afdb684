"""Key/value caches that are written where they lie."""

import tracemalloc

import numpy as np
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import assert_close, normal
from toy_decoders import SWITCH, VOCABULARY, Reference, toy_decoder

import bbrt
import bbrt.ort

CARRY = {"present_key": "past_key", "present_value": "past_value"}


def feed(ids, past):
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, past + len(ids)), np.int64)}


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_stream_is_cut_back_and_survives_failures():
    model, reference = bbrt.compile(toy_decoder("grouped")), Reference(toy_decoder("grouped"))
    stream, text = model.stream(CARRY), []
    assert stream.in_place == ["past_key", "past_value"]
    for length, ids in [(0, [1, 2, 3]), (3, [4]), (2, [5, 6]), (4, list(range(30))), (1, [7]), (0, [8, 9])]:
        stream.truncate(length)
        before, text = stream.state, text[:length] + ids
        with pytest.raises(bbrt.Error):
            stream.run(feed([VOCABULARY], length))
        np.testing.assert_equal({name: stream.state[name] for name in before}, before)
        assert_close(stream.run(feed(ids, length))["logits"][0, -1], reference.logits(text))
    for length in (3, -1):
        with pytest.raises(bbrt.InputError):
            stream.truncate(length)


def test_the_initial_state_is_never_written_to():
    initial = dict(zip(CARRY.values(), normal(2, 1, 2, 9, 16)))
    stream = bbrt.compile(toy_decoder("grouped")).stream(CARRY, initial)
    stream.run(feed([1, 2], 3))
    stream.reset()
    np.testing.assert_equal(stream.state, initial)


def test_state_that_cannot_be_rewound():
    window = dict(zip(CARRY.values(), np.zeros((2, 1, 2, 4, 16), np.float32)))
    for form, initial, message in [("sliding", window, "do not just append"), ("long", None, "long text")]:
        stream = bbrt.compile(toy_decoder(form)).stream(CARRY, initial)
        stream.run(feed([1] * (SWITCH + 2), 0))
        before = stream.state
        with pytest.raises(bbrt.InputError, match=message):
            stream.truncate(SWITCH)
        np.testing.assert_equal(stream.state, before)


def test_one_buffer_as_both_past_and_present():
    model, reference = toy_decoder("grouped"), Reference(toy_decoder("grouped"))
    runner, text = bbrt.ort.InferenceSession(model.SerializeToString()), []
    binding, buffers = runner.io_binding(), np.zeros((2, 1, 2, 10_000, 16), np.float32)
    binding.bind_output("logits")
    for (present, past), buffer in zip(CARRY.items(), buffers):
        binding.bind_ortvalue_input(past, bbrt.ort.OrtValue.ortvalue_from_numpy(buffer))
        binding.bind_ortvalue_output(present, bbrt.ort.OrtValue.ortvalue_from_numpy(buffer))
    for ids in ([1, 2, 3], [4], [5], [6, 7]):
        for name, value in feed(ids, len(text)).items():
            binding.bind_cpu_input(name, value)
        text += ids
        peak = peak_bytes(lambda: runner.run_with_iobinding(binding))
        assert_close(binding.get_outputs()[0].numpy()[0, -1], reference.logits(text))
    assert peak < buffers.nbytes / 10


def test_gradients_pass_through_a_cache():
    model, inputs = toy_decoder("grouped"), feed([1, 2], 3)
    function, compiled = bbrt.from_onnx(model), bbrt.compile(model)
    keys, values, direction = normal(3, 1, 2, 3, 16)

    def loss(values):
        return function(*inputs.values(), keys, values)[0].sum()

    def total(values):
        return compiled(*inputs.values(), keys, values)[0].sum()

    slope = (bbrt.jit(bbrt.grad(loss))(values) * direction).sum()
    assert slope == pytest.approx(total(values + direction) - total(values), rel=1e-4)  # it is linear in the values


def test_a_float16_cache_is_written_in_place():
    model, reference = toy_decoder("grouped"), Reference(toy_decoder("grouped"))
    stream = bbrt.compile(convert_float_to_float16(model)).stream(CARRY)
    stream.run(feed([1, 2, 3], 0))
    assert_close(np.float32(stream.run(feed([4], 3))["logits"][0, -1]), reference.logits([1, 2, 3, 4]), 1e-2)
    assert [stream.state[name].dtype for name in stream.in_place] == [np.float16] * 2
