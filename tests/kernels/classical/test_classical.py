"""The kernels of classical models, trees aside."""

import itertools
from statistics import NormalDist

import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError
from bbrt.kernels.classical.scores import TRANSFORMS as CODES
from bbrt.kernels.classical.svm import KERNEL_TYPES, PANEL


def normalised(weights):
    return weights / weights.sum(axis=1, keepdims=True)


TRANSFORMS = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: normalised(np.exp(x)),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "SOFTMAX_ZERO": lambda x: normalised(np.exp(x) * (x != 0) + ~x.any(axis=1, keepdims=True)),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 17), (131, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_transform(kind, shape, dtype, tolerance):
    x = np.random.default_rng(0).integers(-1, 2, shape) * 20.5
    found = run_guarded("scores.transform", x.astype(dtype), x=x.astype(dtype), transform=CODES[kind])
    np.testing.assert_allclose(found, TRANSFORMS[kind](x), rtol=tolerance)


def test_probit():
    x = np.array([[0.001, 0.2, 0.5, 0.7, 0.99]])
    expected = [[NormalDist().inv_cdf(p) for p in x[0]]]
    np.testing.assert_allclose(
        run_guarded("scores.transform", x, x=x, transform=CODES["PROBIT"]), expected, rtol=2e-3, atol=1e-7
    )


@pytest.mark.parametrize("rows", [0, 1, 70])
@pytest.mark.parametrize(
    ("width", "classes", "total"), [(1, 1, 0.0), (1, 2, 0.0), (1, 2, 1.0), (2, 2, 0.0), (19, 19, 0.0)]
)
def test_classify_takes_the_first_best_label(rows, width, classes, total):
    raw = np.random.default_rng(0).integers(-2, 3, (rows, width)).astype(np.float32) / 2
    labels = np.arange(classes) * 10 + 5
    outputs = {"chosen": np.empty(rows, np.int64), "scores": np.empty((rows, classes), np.float32)}
    chosen, scores = run_guarded(
        "scores.classify", outputs, scores=raw, labels=labels, transform=CODES["LOGISTIC"], total=total
    )
    raw = raw if width == classes else np.hstack([total - raw, raw])
    np.testing.assert_array_equal(chosen, labels[raw.argmax(axis=1)])
    np.testing.assert_allclose(scores, TRANSFORMS["LOGISTIC"](raw), rtol=1e-6)


SIMILARITIES = {
    "LINEAR": lambda x, s: x @ s.T,
    "POLY": lambda x, s: (0.25 * x @ s.T + 0.5) ** 3,
    "RBF": lambda x, s: np.exp(-0.25 * ((x[:, None] - s) ** 2).sum(axis=2)),
    "SIGMOID": lambda x, s: np.tanh(0.25 * x @ s.T + 0.5),
}


def decide(x, vectors, weights, starts, rho, kind):
    panels = np.pad(vectors, [(0, -len(vectors) % PANEL), (0, 0)]).reshape(-1, PANEL, x.shape[1]).mT.copy()
    output = np.empty((len(x), len(rho)), np.float32)
    inputs = dict(rows=x, vectors=panels, coefficients=weights, starts=starts, rho=rho)
    return run_guarded(
        "svm.decide", output, **inputs, kernel_type=KERNEL_TYPES[kind], gamma=0.25, constant=0.5, degree=3
    )


@pytest.mark.parametrize("kind", SIMILARITIES)
@pytest.mark.parametrize(("rows", "counts"), [(0, [3]), (1, [1]), (7, [45]), (4, [16, 17]), (9, [5, 0, 40, 33])])
def test_decisions(kind, rows, counts):
    random = np.random.default_rng(0)
    starts, pairs = np.cumsum([0, *counts]), list(itertools.combinations(range(len(counts)), 2))
    shapes = (rows, 5), (starts[-1], 5), (max(len(counts) - 1, 1), starts[-1]), max(len(pairs), 1)
    x, vectors, weights, rho = (random.standard_normal(shape, np.float32) for shape in shapes)
    values, owners = SIMILARITIES[kind](x.astype(float), vectors), np.repeat(range(len(counts)), counts)
    columns = [weights[j - 1] * (owners == i) + weights[i] * (owners == j) for i, j in pairs] or weights
    found = decide(scattered(x, random), vectors, weights, starts, rho, kind)
    np.testing.assert_allclose(found, values @ np.transpose(columns) + rho, rtol=1e-5, atol=2e-5)


def test_distances_far_from_the_origin_and_damaged_ranges():
    x, one = np.float32([[1e6, 1e6]]), np.float32([[1]])
    np.testing.assert_allclose(decide(x, x + 1, one, np.array([0, 1]), one[0] * 0, "RBF"), [[np.exp(-0.5)]], rtol=1e-6)
    with pytest.raises(RunError):
        decide(x, x, one, np.array([0, 2]), one[0], "RBF")


def test_votes_go_to_the_first_of_equals():
    decisions = np.float32([[1, 1, 1], [-1, 1, 1], [1, -1, -1], [1, -1, 1], [0, 0, 0]])
    found = run_guarded("svm.vote", np.empty(5, np.int64), decisions=decisions, labels=np.array([7, 8, 9]))
    np.testing.assert_array_equal(found, [7, 8, 9, 7, 9])


@pytest.mark.parametrize("classes", [2, 5])
def test_coupling_recovers_consistent_probabilities(classes):
    p = normalised(np.random.default_rng(0).uniform(0.2, 1, (6, classes)))
    odds = np.stack([np.log(p[:, i] / p[:, j]) for i, j in itertools.combinations(range(classes), 2)], 1, dtype="f4")
    ones = np.ones(odds.shape[1], np.float32)
    found = run_guarded("svm.couple", p.astype(np.float32), decisions=(odds + 1) / 2, slopes=-2 * ones, intercepts=ones)
    np.testing.assert_allclose(found, p, atol=5e-3)


@pytest.mark.parametrize("keys", [[3], [-(2**62), 0, 2, 3, 2**62 + 1], [-1.5, 0.0, 2.0], [0.0, 3.0, np.nan], [np.nan]])
def test_lookup(keys):
    keys = np.array(keys)
    values = np.resize([keys, keys + 1, keys - 1, keys * np.nan if keys.dtype == float else keys], 1100)
    positions = {str(key): position for position, key in enumerate(keys)}
    found = run_guarded("lookup.position", np.empty(1100, np.int64), x=values, keys=keys)
    np.testing.assert_array_equal(found, [positions.get(str(value), len(keys)) for value in values])
