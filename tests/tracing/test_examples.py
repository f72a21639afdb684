import re

import numpy as np
import pytest
from support import ROOT, assert_close, example

import bbrt


def test_the_classifier_reaches_its_accuracy():
    assert example("classifier")["main"]() > 0.97


def test_the_gaussian_process_finds_the_noise():
    noise, error = example("gaussian_process")["main"]()
    assert 0.08 < noise < 0.12
    assert error < 0.05


@pytest.mark.network
def test_the_sentence_encoder_equals_pooling_in_numpy(tmp_path):
    joined, apart = example("sentence_encoder"), example("embed")
    joined["build"](tmp_path / "encoder.bbrt")
    minilm = bbrt.compile(apart["hf_hub_download"](apart["REPOSITORY"], "onnx/model.onnx"))
    expected = apart["embed"](minilm, joined["SENTENCES"]).astype(np.float32)
    assert_close(joined["embed"](tmp_path / "encoder.bbrt", joined["SENTENCES"]), expected)


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "writing-models.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["slopes"].shape == (5, 8, 4)
