import math

import numpy as np
import pytest

from benchmarks.comparison import largest_difference

BARELY_FIRST, BARELY_SECOND = [0.50000006, 0.5], [0.49999994, 0.50000006]


@pytest.mark.parametrize(
    "scores, expected_scores, is_excused",
    [
        (BARELY_FIRST, BARELY_SECOND, True),
        (BARELY_SECOND, BARELY_SECOND, False),  # the label contradicts its own scores
        ([0.5001, 0.4999], BARELY_SECOND, False),
        ([0.2, 0.8], [0.2, 0.8], False),
    ],
)
def test_labels_may_differ_only_at_a_tie(scores, expected_scores, is_excused):
    found = [np.array([0]), np.array([scores], np.float32)]
    expected = [np.array([1]), np.array([expected_scores], np.float32)]
    assert largest_difference(found, expected) == (pytest.approx(0, abs=1e-6) if is_excused else math.inf)
