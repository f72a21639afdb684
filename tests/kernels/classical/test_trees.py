import operator

import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.compiler.primitives.forest import GT, LEQ, MEMBER, Forest, pack
from bbrt.errors import ModelError, RunError
from bbrt.kernels.classical.trees import AGGREGATES

COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
# 0.1 and 1e300 are no float32, and 1e-50 rounds to zero.
VALUES = np.array([0, -0.0, 1, -1, 2, 0.1, np.float32(0.1), 1e-50, -1e-50, 1e300, np.inf, -np.inf, np.nan])


def random_forest(random, trees, size, targets, sharing=0.0):
    """Any mix of modes and edge values. With `sharing`, branches have several parents, in any tree."""
    children = []

    def grow(budget):
        if children and random.random() < sharing:
            return random.integers(len(children))
        if budget == 0:
            return ~random.integers(20)
        left = random.integers(budget)
        children.append((grow(left), grow(budget - 1 - left)))
        return len(children) - 1

    roots = np.array([grow(random.integers(size + 1)) for _ in range(trees)], np.int64)
    count = len(children)
    modes = random.integers(0, 7, count)
    sets = [random.choice(VALUES[:-1], random.integers(5)) for _ in range(np.sum(modes == MEMBER))]
    tests = random.integers(0, 4, count), modes, random.choice(VALUES, count), random.random(count) < 0.5
    weights = random.integers(0, 20, 30), random.integers(0, targets, 30), random.integers(-9, 9, 30) / 4
    return Forest(roots, *tests, *np.array(children, np.int64).reshape(-1, 2).T, sets, 20, *weights)


def predict(forest, row, targets, aggregate):
    sets = dict(zip(np.flatnonzero(forest.modes == MEMBER), forest.sets))
    found = [[] for _ in range(targets)]
    for node in forest.roots:
        while node >= 0:
            value = np.float64(row[forest.features[node]])
            if np.isnan(value):
                holds = forest.missing_is_true[node]
            else:
                holds = (
                    value in sets[node]
                    if node in sets
                    else COMPARISONS[forest.modes[node]](value, forest.thresholds[node])
                )
            node = forest.if_true[node] if holds else forest.if_false[node]
        for entry in np.flatnonzero(forest.leaves == ~node):
            found[forest.targets[entry]].append(forest.weights[entry])
    combine = {"MIN": min, "MAX": max}.get(aggregate, sum)
    totals = np.array([combine(weights or [0.0]) for weights in found])
    return totals / max(len(forest.roots), 1) if aggregate == "AVERAGE" else totals


def run(tables, x, targets, aggregate):
    inputs = dict(tables._asdict(), rows=x, base=np.arange(targets, dtype=np.float64))
    return run_guarded("trees.ensemble", np.empty((len(x), targets)), **inputs, aggregate=AGGREGATES[aggregate])


def random_rows(random, count, dtype):
    with np.errstate(over="ignore"):
        return random.choice(VALUES, (count, 4)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(
    ("rows", "trees", "size", "targets", "sharing"),
    [(0, 2, 3, 1, 0), (3, 0, 0, 2, 0), (2, 131, 9, 1, 0), (3, 131, 5, 3, 0), (12, 5, 300, 1, 0), (161, 4, 60, 1, 0),
     (100, 4, 60, 5, 0), (40, 1, 200, 2, 0.05), (40, 6, 40, 1, 0.1), (5, 6, 40, 1, 0.1), (20, 3, 0, 1, 0)],
)  # fmt: skip
def test_agrees_with_a_plain_walk(dtype, aggregate, rows, trees, size, targets, sharing):
    random = np.random.default_rng([rows, trees, AGGREGATES[aggregate]])
    forest = random_forest(random, trees, size, targets, sharing)
    x = random_rows(random, rows, dtype)
    expected = np.array([predict(forest, row, targets, aggregate) for row in x]).reshape(rows, targets)
    tables = pack(forest, targets, aggregate, x.dtype)
    np.testing.assert_array_equal(run(tables, scattered(x, random), targets, aggregate), expected + np.arange(targets))


def chain(length, features):
    """One tree whose branch n asks whether feature `features[n]` exceeds n, and stops at leaf n if not."""
    steps, leaves = np.arange(length), np.arange(length + 1)
    tests = features, np.full(length, GT), steps * 1.0, np.zeros(length, bool)
    following = np.append(steps[1:], ~length)
    return Forest(np.array([0]), *tests, following, ~steps, [], length + 1, leaves, leaves * 0, leaves * 1.0)


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_very_deep_tree(rows, dtype):
    x = np.resize(np.array([[0], [17], [1499], [5000]], dtype), (rows, 1))
    tables = pack(chain(1500, np.zeros(1500, np.int64)), 1, "SUM", x.dtype)
    np.testing.assert_array_equal(run(tables, x, 1, "SUM"), np.minimum(x, 1500))


def test_more_columns_than_narrow_nodes_can_name():
    count = 2**17 - 1
    steps, leaves = np.arange(count), np.arange(count + 1)
    children = [np.where(2 * steps + side < count, 2 * steps + side, ~(2 * steps + side - count)) for side in (1, 2)]
    tests = steps, np.full(count, LEQ), np.zeros(count), np.zeros(count, bool)
    forest = Forest(np.array([0]), *tests, *children, [], count + 1, leaves, leaves * 0, leaves * 1.0)
    tables = pack(forest, 1, "SUM", np.dtype(np.float32))
    x = np.random.default_rng(0).standard_normal((2, count))
    np.testing.assert_array_equal(run(tables, x, 1, "SUM"), [predict(forest, row, 1, "SUM") for row in x])


def test_a_cycle_is_refused():
    forest = chain(3, np.zeros(3, np.int64))._replace(if_true=np.array([1, 2, 1]))
    with pytest.raises(ModelError, match="cycle"):
        pack(forest, 1, "SUM", np.dtype(np.float32))


def test_a_feature_past_the_end_of_the_row():
    tables = pack(chain(1, np.array([7])), 1, "SUM", np.dtype(np.float32))
    with pytest.raises(RunError, match="reads feature 7, but the input has 4"):
        run(tables, np.zeros((1, 4), np.float32), 1, "SUM")


@pytest.mark.parametrize("rows", [2, 128])
@pytest.mark.parametrize("table", ["nodes", "trees", "sweeps", "first_targets"])
def test_damaged_tables_stay_in_bounds(rows, table):
    random = np.random.default_rng(0)
    tables = pack(random_forest(random, 9, 30, 3), 3, "MAX", np.dtype(np.float32))
    damaged = getattr(tables, table).copy()
    if table == "nodes":  # keep the columns, since those past the last hold whatever the scratch did
        damaged[:, 0] = random.integers(0, 2**32, len(damaged))
        damaged[:, 1] |= random.integers(0, 2**16, len(damaged), np.uint32) << 16
    else:
        damaged.flat[::2] = random.integers(0, 2**32, (damaged.size + 1) // 2)
    totals = run(tables._replace(**{table: damaged}), random_rows(random, rows, np.float32), 3, "MAX") - np.arange(3)
    assert np.isin(totals, [0, *tables.weights.flat]).all()
