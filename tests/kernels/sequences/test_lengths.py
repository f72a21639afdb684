import numpy as np
import pytest
from guarded import run_guarded

from bbrt.errors import RunError

HIDDEN = -np.inf


def seen(wanted, bias):
    wanted, bias = np.array(wanted, np.int64), np.array(bias, np.float32, ndmin=4)
    return run_guarded("lengths.seen", np.empty_like(wanted), wanted=wanted, bias=bias).tolist()


@pytest.mark.parametrize(
    ("bias", "length"),
    [
        ([0, 0, HIDDEN, -1e4], 2),
        ([0, HIDDEN, 0, HIDDEN], 3),
        ([0, 0, -100, HIDDEN], 3),
        ([0, HIDDEN, np.nan, HIDDEN], 3),
        ([HIDDEN] * 4, 4),
        ([-1e30] * 4, 4),
        ([0] * 37 + [HIDDEN] * 40, 37),
    ],
)
def test_a_mask_of_keys(bias, length):
    assert seen([1, 1000], bias) == [length, len(bias)]


def test_the_tokens_that_are_seen_see_others():
    sees = np.eye(5) + np.eye(5, k=1) * [0, 1, 1, 0, 1]
    assert seen([1, 4], np.where(sees, 0, HIDDEN)) == [3, 5]


def test_batches_must_agree():
    with pytest.raises(RunError):
        seen([1, 1, 1], np.zeros((2, 1, 1, 4)))
