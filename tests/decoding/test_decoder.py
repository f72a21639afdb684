import functools
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from sketches import sketch
from toy_decoders import CONTEXT, FORMS, VOCABULARY, Reference, toy_decoder

import bbrt
from bbrt.decoding import caches
from bbrt.runtime.stream import Stream

PROMPT = [3, 14, 15, 9, 26, 5, 35]


@functools.cache
def opened(form):
    return bbrt.compile(toy_decoder(form), threads=1), Reference(toy_decoder(form))


def pair(form="grouped"):
    return bbrt.Decoder(opened(form)[0]), opened(form)[1]


@pytest.fixture
def calls(monkeypatch):
    """The shape of the ids in each call of a model."""
    shapes, run = [], Stream.run

    def counted(self, feed, *others):
        shapes.append(feed["input_ids"].shape)
        return run(self, feed, *others)

    monkeypatch.setattr(Stream, "run", counted)
    return shapes


@pytest.mark.parametrize("form", FORMS)
def test_turns_give_what_a_fresh_start_does(form, monkeypatch):
    monkeypatch.setattr(caches, "CHUNK", 4)
    decoder, reference = pair(form)
    second = [*PROMPT, *reference.greedy(PROMPT, 8), 7, 8, 9]
    for prompt in (PROMPT, second, second, [*second[:14], 1], second[:13], [*PROMPT[:3], 2], [4], second):
        assert list(decoder.generate(prompt, 8)) == reference.greedy(prompt, 8)


@pytest.mark.parametrize("form", ["grouped", "spelled"])
def test_only_what_is_new_is_computed(form, calls):
    decoder, _ = pair(form)
    answer = list(decoder.generate(PROMPT, 3))
    list(decoder.generate([*PROMPT, *answer, 1, 2], 1))
    list(decoder.generate([*PROMPT[:5], 0], 1))
    decoder.reset()
    list(decoder.generate(PROMPT, 1))
    assert [count for _, count in calls] == [6, 1, 1, 1, 2, 1, 1, 6, 1]


@pytest.mark.parametrize("form", FORMS)
def test_each_row_of_a_batch_is_as_it_is_alone(form, calls):
    decoder, reference = pair(form)
    prompts = [PROMPT[:2], PROMPT + PROMPT, [8], PROMPT]
    alone = [reference.greedy(prompt, 8) for prompt in prompts]
    assert list(decoder.generate(prompts, 8)) == np.transpose(alone).tolist()
    assert calls[-1] == ((1, 1) if form == "long" else (4, 1))
    for stop in {alone[1][2], alone[2][3]}:
        for row, tokens in zip(alone, zip(*decoder.generate(prompts, 8, stop=[stop])), strict=True):
            kept = row[: row.index(stop)] if stop in row else row
            assert list(tokens) == kept + [None] * (len(tokens) - len(kept))


def test_a_merged_decoder_takes_a_short_turn_one_token_at_a_time(calls):
    decoder, reference = pair("merged")
    text = [*PROMPT, *decoder.generate(PROMPT, 2), 1, 2]
    assert list(decoder.generate(text, 1)) == reference.greedy(text, 1)
    assert [count for _, count in calls] == [6, 1, 1, 1, 1, 1]


def test_generations_may_be_abandoned_or_interleaved():
    decoder, reference = pair()
    next(decoder.generate(PROMPT))
    steps = zip(decoder.generate(PROMPT, 5), decoder.generate([1, 2], 5))
    assert list(steps) == list(zip(reference.greedy(PROMPT, 5), reference.greedy([1, 2], 5)))


@pytest.mark.parametrize("form", ["grouped", "sliding"])
def test_ctrl_c_just_after_the_cache_has_grown(form, monkeypatch):
    (decoder, reference), run = pair(form), Stream.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    steps = decoder.generate(PROMPT)
    text = [*PROMPT, next(steps)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stream, "run", interrupted)
        next(steps)
    assert list(decoder.generate(text, 5)) == reference.greedy(text, 5)


def test_a_seed_repeats_a_sample():
    decoder, reference = pair()
    first, again, other = (list(decoder.generate(PROMPT, 12, temperature=3, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert list(decoder.generate(PROMPT, 5, temperature=3, top_k=1)) == reference.greedy(PROMPT, 5)


@pytest.mark.parametrize(
    ("name", "file", "form"),
    [("genai_config.json", "model.onnx", "grouped"), ("generation_config.json", "onnx/model.onnx", "spelled")],
)
def test_a_folder_names_its_stops_and_its_context(tmp_path, name, file, form):
    expected = opened(form)[1].greedy(PROMPT, 6)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    onnx.save(toy_decoder(form), tmp_path / file)
    settings = {"eos_token_id": expected[3], "context_length": 20}
    (tmp_path / name).write_text(json.dumps({"model": settings} if "genai" in name else settings))
    for source in (tmp_path, tmp_path / file):
        decoder = bbrt.Decoder(source, threads=1)
        assert list(decoder.generate(PROMPT)) == expected[: expected.index(expected[3])]
        assert list(decoder.generate(PROMPT, 6, stop=[])) == expected
        assert decoder.context_length == 20


def test_a_saved_model_needs_numpy_alone(tmp_path):
    model, reference = opened("sliding")
    model.save(tmp_path / "toy.bbrt")
    code = f"""import sys; sys.modules.update(onnx=None, google=None, ml_dtypes=None); import bbrt
print(list(bbrt.Decoder(sys.argv[1]).generate({PROMPT}, 5)))"""
    found = subprocess.run([sys.executable, "-c", code, tmp_path / "toy.bbrt"], capture_output=True, check=True)
    assert json.loads(found.stdout) == reference.greedy(PROMPT, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "one or more"),
        ({"ids": "hello"}, "token ids"),
        ({"ids": [[1], []]}, "one or more"),
        ({"ids": [1, VOCABULARY]}, "vocabulary .* 0 to 49; found 50"),
        ({"ids": [-1]}, "vocabulary"),
        ({"ids": [1.5]}, "whole number"),
        ({"ids": [1] * (CONTEXT + 1)}, "context length of 40"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop": "."}, "stop"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(bbrt.InputError, match=message):
        pair()[0].generate(**{"ids": PROMPT} | arguments)


def test_generating_past_the_context_is_an_error_after_the_tokens_that_fit():
    (decoder, reference), tokens = pair(), []
    with pytest.raises(bbrt.InputError, match="context length"):
        tokens.extend(decoder.generate([1] * (CONTEXT - 2)))
    assert tokens == reference.greedy([1] * (CONTEXT - 2), 3)
    assert list(decoder.generate(PROMPT, 2)) == reference.greedy(PROMPT, 2)


def test_what_is_not_a_decoder(tmp_path):
    for source, message in [
        (tmp_path, "no .onnx"),
        (sketch("float[n] x", "y = Relu(x)"), "a decoder takes"),
        (sketch("int64[b,n] input_ids", "logits = Neg(input_ids)"), "with a cache"),
        (sketch("int64[b,n] input_ids, int64[1] image", "logits = Add(input_ids, image)"), "also needs 'image'"),
    ]:
        with pytest.raises(bbrt.ModelError, match=message):
            bbrt.Decoder(source)
