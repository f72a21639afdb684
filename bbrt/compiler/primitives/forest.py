"""Packs a tree ensemble for bbrt/kernels/classical/trees.pyx, whose opening note describes the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bbrt.errors import ModelError
from bbrt.kernels.classical.trees import table_types

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))
NARROW_NODE, WIDE_NODE, TREE, COLUMN = table_types()
SWEEPS_PER_STEP = 12  # sweeping this many branches costs about what one step of the walk does


class Forest(NamedTuple):
    """An ensemble as ONNX describes it. A child or a root is the index of a branch, or `~index` of a leaf."""

    roots: np.ndarray
    # For each branch:
    features: np.ndarray
    modes: np.ndarray
    thresholds: np.ndarray  # float64
    missing_is_true: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    sets: Sequence[np.ndarray]  # of the MEMBER branches, in order
    leaf_count: int
    # For each weight:
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Tables(NamedTuple):
    """The kernel's constant operands."""

    nodes: np.ndarray
    trees: np.ndarray
    sweeps: np.ndarray
    columns: np.ndarray
    first_targets: np.ndarray
    weights: np.ndarray


class _Tests(NamedTuple):
    """Branches of the one kind that the kernel knows: `children[key > threshold]`."""

    columns: np.ndarray  # twice the feature, plus one where NaN has the highest key
    thresholds: np.ndarray
    children: np.ndarray


def _key_bounds(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The highest key of a `dtype` float that is below each value, and of one that is at most that value."""
    with np.errstate(over="ignore"):
        nearest = values.astype(dtype) + dtype.type(0)
    bits = nearest.view(f"u{dtype.itemsize}")
    keys = np.where(nearest < 0, ~bits, bits | bits.dtype.type(1 << 8 * dtype.itemsize - 1))
    return keys - (nearest >= values), keys - (nearest > values)


def _search(bounds: list[int], outcomes: list[int], column: int, added: list[tuple[int, ...]], first: int) -> int:
    """Adds a binary search among intervals of keys, numbering its tests from `first`, and returns its root."""
    if not bounds:
        return outcomes[0]
    middle = len(bounds) // 2
    low = _search(bounds[:middle], outcomes[: middle + 1], column, added, first)
    high = _search(bounds[middle + 1 :], outcomes[middle + 1 :], column, added, first)
    added.append((column, bounds[middle], low, high))
    return first + len(added) - 1


def _as_tests(forest: Forest, dtype: np.dtype) -> _Tests:
    modes, count = forest.modes, len(forest.modes)
    below, at_most = _key_bounds(forest.thresholds, dtype)
    true_is_high = (modes == GTE) | (modes == GT)
    thresholds = np.where((modes == LEQ) | (modes == GT), at_most, below)
    never = np.isnan(forest.thresholds)  # no number compares true with NaN
    thresholds[never] = 0
    thresholds[never & true_is_high] = np.iinfo(thresholds.dtype).max - 1
    columns = 2 * forest.features + (true_is_high == forest.missing_is_true)
    children = np.stack([forest.if_true, forest.if_false], axis=1)
    children[true_is_high] = children[true_is_high, ::-1]

    added: list[tuple[int, ...]] = []
    sets = iter(forest.sets)
    for branch in np.flatnonzero(modes >= EQ).tolist():
        values = np.unique(next(sets)) if modes[branch] == MEMBER else forest.thresholds[branch : branch + 1]
        pairs = np.stack(_key_bounds(values, dtype), axis=1)
        bounds = pairs[pairs[:, 0] != pairs[:, 1]].ravel().tolist()  # without values that `dtype` cannot hold
        if_true, if_false = children[branch].tolist()
        outside, inside = (if_true, if_false) if modes[branch] == NEQ else (if_false, if_true)
        outcomes = [outside, *[inside, outside] * (len(bounds) // 2)]
        if_missing = if_true if forest.missing_is_true[branch] else if_false
        if if_missing != outside or not bounds:
            bounds, outcomes = [0, *bounds], [if_missing, *outcomes]
        _search(bounds, outcomes, 2 * int(forest.features[branch]), added, count)
        columns[branch], thresholds[branch], children[branch, 0], children[branch, 1] = added.pop()
    return _Tests(
        np.concatenate([columns, np.array([test[0] for test in added], np.int64)]),
        np.concatenate([thresholds, np.array([test[1] for test in added], thresholds.dtype)]),
        np.concatenate([children, np.array([test[2:] for test in added], np.int64).reshape(-1, 2)]),
    )


def _levels(children: np.ndarray, tops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each branch's longest distance from a top, and the last top above it; -1 for those that none reaches.

    Branches may share a child: converters write a test for membership as a chain of equalities that do.
    """
    parents = np.zeros(len(children), np.int64)
    frontier = tops
    while frontier.size:
        below, counts = np.unique(children[frontier][children[frontier] >= 0], return_counts=True)
        frontier = below[parents[below] == 0]
        parents[below] += counts
    levels, trees = np.full(len(children), -1), np.full(len(children), -1)
    trees[tops] = np.arange(len(tops))
    frontier, level = tops, 0
    while frontier.size:
        levels[frontier] = level
        rows, sides = np.nonzero(children[frontier] >= 0)
        below = children[frontier[rows], sides]
        np.maximum.at(trees, below, trees[frontier[rows]])
        np.subtract.at(parents, below, 1)
        frontier, level = np.unique(below[parents[below] == 0]), level + 1
    if parents.any():
        raise ModelError("a tree has a cycle")
    return levels, trees


def _leaf_table(forest: Forest, target_count: int, aggregate: str) -> tuple[np.ndarray, np.ndarray]:
    """Each leaf's first target, and its weights for as many targets as the widest leaf spans."""
    first = np.full(max(forest.leaf_count, 1), target_count)
    np.minimum.at(first, forest.leaves, forest.targets)
    width = int(np.max(forest.targets - first[forest.leaves], initial=0)) + 1
    first = np.minimum(first, target_count - width)
    combine = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
    weights = np.full((len(first), width), 0.0 if combine is np.add else np.nan)
    combine.at(weights, (forest.leaves, forest.targets - first[forest.leaves]), forest.weights)
    return first, weights


def _plan_trees(starts: np.ndarray, levels: np.ndarray, is_branch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table of trees, and the branches that they sweep. The arguments describe slots, and where each tree's are."""
    table, sweeps = np.zeros(len(starts), TREE), [np.empty(0, np.int64)]
    swept = 0
    for tree, start, end in zip(table, starts.tolist(), [*starts[1:].tolist(), len(levels)]):
        branches = start + np.flatnonzero(is_branch[start:end])
        depth = int(levels[end - 1])
        costs = np.cumsum(np.bincount(levels[branches] + 1, minlength=depth + 1)[: depth + 1])
        best = int(np.argmin(costs - SWEEPS_PER_STEP * np.arange(depth + 1)))
        sweeps.append(branches[: costs[best]])
        tree["root"], tree["depth"], tree["swept_levels"] = start, depth, best
        tree["first_sweep"], tree["last_sweep"] = swept, swept + costs[best]
        swept += costs[best]
    return table, np.concatenate(sweeps).astype(np.uint32)


def _as_rows(records: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """An operand holds plain numbers, so each record becomes a row of them."""
    return records[:, None].view(dtype)


def pack(forest: Forest, target_count: int, aggregate: str, dtype: np.dtype) -> Tables:
    """Tables for rows of `dtype`, float32 or float64; for float64 anyway, if the narrow nodes cannot hold the trees."""
    tests = _as_tests(forest, dtype)
    # Each branch owns a pair of slots for its children. A top above each root gives the root a slot too.
    tops = len(tests.children) + np.arange(len(forest.roots))
    children = np.concatenate([tests.children, np.repeat(forest.roots[:, None], 2, axis=1)])
    levels, trees = _levels(children, tops)
    owners = np.lexsort((levels, trees))[np.count_nonzero(levels < 0) :]
    first_slots = np.zeros(len(children), np.int64)
    first_slots[owners] = 2 * np.arange(len(owners))
    occupants = children[owners].ravel()
    occupants[first_slots[tops] + 1] = ~0
    is_branch = occupants >= 0
    slots, branches, leaves = np.flatnonzero(is_branch), occupants[is_branch], ~occupants[~is_branch]

    used, columns = np.unique(tests.columns[branches], return_inverse=True)
    jumps = first_slots[branches] - slots
    fits = (
        len(used) <= np.iinfo(NARROW_NODE["column"]).max and jumps.max(initial=0) <= np.iinfo(NARROW_NODE["jump"]).max
    )
    if dtype == np.float32 and not fits:
        return pack(forest, target_count, aggregate, np.dtype(np.float64))
    key = tests.thresholds.dtype
    nodes = np.zeros(max(len(occupants), 1), NARROW_NODE if dtype == np.float32 else WIDE_NODE)
    nodes["threshold"][slots] = tests.thresholds[branches]
    nodes["column"][slots], nodes["jump"][slots] = columns + 1, jumps

    first_targets, weights = _leaf_table(forest, target_count, aggregate)
    with np.errstate(over="ignore"):
        weights = weights.astype(dtype)
    if target_count == 1 and aggregate in ("SUM", "AVERAGE"):
        leaves, first_targets, weights = weights[leaves, 0].view(key), first_targets[:0], weights[:0]
    nodes["threshold"][np.flatnonzero(~is_branch)] = leaves

    table, sweeps = _plan_trees(first_slots[tops], np.repeat(levels[owners], 2), is_branch)
    if np.any(trees[branches] != trees[owners[slots // 2]]):  # trees that share branches have no levels of their own
        table["depth"] = levels.max()
        table["swept_levels"] = table["first_sweep"] = table["last_sweep"] = 0
    table = table[np.argsort(~table["depth"], kind="stable")]
    reads = np.zeros(len(used), COLUMN)
    reads["feature"], reads["missing_is_high"] = np.divmod(used, 2)
    nodes, table, columns = _as_rows(nodes, key), _as_rows(table, np.uint32), _as_rows(reads, np.uint32)
    return Tables(nodes, table, sweeps, columns, first_targets.astype(np.uint32), weights)
