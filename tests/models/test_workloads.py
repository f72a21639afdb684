"""The twenty benchmark workloads, at their own sizes and at others."""

import numpy as np
import pytest

from benchmarks import feeds
from benchmarks.workloads import DEFAULT_GROUPS, WORKLOADS

pytestmark = pytest.mark.models


def voices():
    for batch, samples, rate in [(3, 576, 16_000), (1, 288, 8000), (2, 288, 8000)]:
        [feed] = feeds.normal(input=(batch, samples), state=(2, batch, 128))()
        yield {name: 0.1 * array for name, array in feed.items()} | {"sr": np.array(rate)}


def padded_sentences():
    for batch, length in [(1, 2), (3, 37), (2, 200)]:
        [feed] = feeds.tokens(batch, [length], types=True)()
        feed["attention_mask"][-1, length // 2 :] = 0
        yield feed


def phrases():
    [feed] = feeds.phonemes()
    for length in (1, 7, 33):
        yield feed | {"input": feed["input"][:, :length], "input_lengths": np.array([length])}
    yield feed | {"input": feed["input"].reshape(2, 30), "input_lengths": np.array([30, 19])}


def stacked(make, count):
    """A batch of `count` entries, each the feed's own rolled along its last axis."""
    return lambda: [
        {
            name: np.concatenate([np.roll(array, 5 * entry, -1) for entry in range(count)])
            for name, array in feed.items()
        }
        for feed in make()
    ]


OTHER_SIZES = {
    "mlp_1": [feeds.normal(x=(7, 64)), feeds.normal(x=(333, 64))],
    "logreg_1": [feeds.table(37)],
    "forest_1": [feeds.table(17), feeds.table(37)],
    "silero_vad": [voices],
    "oww_mel": [stacked(feeds.wake_word_audio, 3), feeds.normal(input=(1, 16_001))],
    "oww_embed": [feeds.normal(input_1=(3, 76, 32, 1))],
    "ocr_cls": [stacked(feeds.page(48, 192), 5), feeds.page(48, 101), feeds.page(32, 100)],
    "magika": [stacked(feeds.file_bytes, 3)],
    "ocr_det": [feeds.page(64, 64), stacked(feeds.page(96, 224), 3)],
    "ocr_rec": [feeds.page(48, 17), stacked(feeds.page(48, 203), 3)],
    "minilm_16": [padded_sentences],
    "minilm_int8_32": [padded_sentences],
    "piper": [phrases],
    "resnet50": [feeds.images(1, 32, 32), feeds.images(3, 131, 173)],
    "gpt2_decode": [feeds.decoding(9, [0, 1]), feeds.decoding(5, [333]), stacked(feeds.decoding(2, [17]), 3)],
}


@pytest.mark.parametrize(
    "workload", [each for each in WORKLOADS if each.group in DEFAULT_GROUPS], ids=lambda workload: workload.name
)
def test_workload(workload, check_model):
    makers = [workload.feeds, *OTHER_SIZES.get(workload.name, ())]
    check_model(workload.path(), [feed for make in makers for feed in make()], workload.tolerance)
