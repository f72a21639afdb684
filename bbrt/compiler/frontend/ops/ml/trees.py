"""Tree ensembles: TreeEnsemble, and the classifier and regressor that came before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT16, FLOAT32, FLOAT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.primitives.forest import MEMBER, MODES, Forest, pack
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.scores import DOMAIN, as_table, classified, code_of, either_list, transformed
from bbrt.kernels.classical.trees import AGGREGATES

# TreeEnsemble gives these by number, and the older operators by name.
AGGREGATE_NAMES = ("AVERAGE", "SUM", "MIN", "MAX")
TRANSFORM_NAMES = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
MAX_TARGETS = 1 << 24
NODE_LISTS = ("nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids")


def _integers(lists: Sequence[Any], what: str) -> np.ndarray:
    require(len(set(map(len, lists))) == 1, "the lists that describe its {0} differ in length", what)
    return np.array(lists, np.int64)


def _all_below(numbers: np.ndarray, limit: Any, what: str) -> None:
    require(bool(np.all((numbers >= 0) & (numbers < limit))), "{0} is out of range", what)


def _evaluate(x: Value, forest: Forest, targets: int, aggregate: str, base: np.ndarray, element: int) -> Value:
    x = as_table(x)
    require(0 < targets <= MAX_TARGETS, "it cannot have {0} targets", targets)
    require(len(base) in (0, 1, targets), "it has {0} base values for {1} targets", len(base), targets)
    require(len(forest.thresholds) == len(forest.modes), "the lists that describe its nodes differ in length")
    require(len(forest.weights) == len(forest.targets), "the lists that describe its leaves differ in length")
    _all_below(forest.targets, targets, "a leaf's target")
    _all_below(forest.features, dims.MAX_AXIS, "a feature")
    last = int(forest.features.max(initial=-1))
    require(dims.less(last, x.shape[1]), "a tree reads feature {0}, but the input has {1}", last, x.shape[1])
    code = code_of(aggregate, AGGREGATES, "aggregate_function")
    tables = pack(forest, targets, aggregate, np.dtype(np.float32 if x.element in (FLOAT32, FLOAT16) else np.float64))
    operands = {name: constant(table) for name, table in tables._asdict().items()}
    rows = cast(x, FLOAT32 if tables.weights.dtype == np.float32 else FLOAT64)
    result = Type(element, (x.shape[0], targets))
    return kernel(
        "trees.ensemble", result, rows=rows, base=constant(np.resize(base, targets)), aggregate=code, **operands
    )


@operator(domain=DOMAIN)
def TreeEnsemble(
    x: Value,
    *,
    tree_roots: list[int],
    nodes_featureids: list[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_truenodeids: list[int],
    nodes_trueleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_falseleafs: list[int],
    leaf_targetids: list[int],
    leaf_weights: np.ndarray,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: np.ndarray | None = None,  # a hint about speed only
    membership_values: np.ndarray | None = None,
    n_targets: int | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    missing = nodes_missing_value_tracks_true or [0] * len(nodes_featureids)
    lists = [nodes_featureids, nodes_modes, missing, nodes_truenodeids, nodes_falsenodeids]
    table = _integers([*lists, nodes_trueleafs, nodes_falseleafs], "nodes")
    features, modes, children, is_leaf = table[0], table[1], table[3:5], table[5:] != 0
    roots, targets = np.array(tree_roots, np.int64), np.array(leaf_targetids, np.int64)
    _all_below(children, np.where(is_leaf, len(targets), len(modes)), "a child")
    _all_below(roots, len(modes), "a root")
    _all_below(modes, len(MODES), "a mode")
    _all_below(np.array([aggregate_function]), len(AGGREGATE_NAMES), "aggregate_function")
    _all_below(np.array([post_transform]), len(TRANSFORM_NAMES), "post_transform")
    members = np.ravel(() if membership_values is None else membership_values).astype(np.float64)
    sets = [values[~np.isnan(values)] for values in np.split(members, np.flatnonzero(np.isnan(members[:-1])) + 1)]
    found, needed = len(sets) * bool(members.size), np.count_nonzero(modes == MEMBER)
    require(found == needed, "it has {0} sets for {1} tests of membership", found, needed)
    if_true, if_false = np.where(is_leaf, ~children, children)
    thresholds, weights = (array.astype(np.float64).ravel() for array in (nodes_splits, leaf_weights))
    leaves = np.arange(len(targets))
    forest = Forest(
        roots,
        features,
        modes,
        thresholds,
        table[2] != 0,
        if_true,
        if_false,
        sets,
        len(leaves),
        leaves,
        targets,
        weights,
    )
    count = int(targets.max(initial=0)) + 1 if n_targets is None else n_targets
    element = FLOAT64 if x.element == FLOAT64 else FLOAT32
    totals = _evaluate(x, forest, count, AGGREGATE_NAMES[aggregate_function], np.zeros(0), element)
    return cast(transformed(totals, TRANSFORM_NAMES[post_transform]), x.element)


def _floats(attributes: dict[str, Any], name: str) -> np.ndarray:
    """Takes an attribute that comes as a list of float32, or as a tensor of any precision."""
    listed = attributes.pop(name, ())
    return np.array(attributes.pop(f"{name}_as_tensor", listed), np.float64).ravel()


def _listed_forest(attributes: dict[str, Any], prefix: str) -> tuple[Forest, np.ndarray]:
    """The forest and base values of the older operators, which list branches and leaves together by (tree, id)."""
    names = attributes.pop("nodes_modes", ())
    choices = {name: code for code, name in enumerate((*MODES[:MEMBER], "LEAF"))}
    codes = {name: code_of(name, choices, "a node's mode") for name in set(names)}
    missing = attributes.pop("nodes_missing_value_tracks_true", ()) or [0] * len(names)
    lists = [*(attributes.pop(name, ()) for name in NODE_LISTS), missing, [codes[name] for name in names]]
    trees, ids, features, true_ids, false_ids, missing, modes = _integers(lists, "nodes")
    lists = [attributes.pop(f"{prefix}_{name}", ()) for name in ("treeids", "nodeids", "ids")]
    weight_trees, weight_ids, targets = _integers(lists, "leaves")
    thresholds, weights, base, _ = (
        _floats(attributes, name) for name in ("nodes_values", f"{prefix}_weights", "base_values", "nodes_hitrates")
    )
    require(not attributes, "it has unknown attributes: {0}", ", ".join(attributes))
    require(len(thresholds) == len(ids) and len(weights) == len(targets), "its lists differ in length")

    is_leaf = modes == MEMBER
    numbers = np.where(is_leaf, ~(np.cumsum(is_leaf) - 1), np.cumsum(~is_leaf) - 1)
    _all_below(np.concatenate([trees, ids]), dims.MAX_AXIS, "an id")
    keys, first = np.unique(trees << 32 | ids, return_index=True)
    require(len(keys) == len(ids), "two nodes of one tree have the same id")

    def find(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        places = np.searchsorted(keys, tree << 32 | node)
        _all_below(places, len(keys), "the id of a child or of a weight's leaf")
        exists = (trees[first[places]] == tree) & (ids[first[places]] == node)
        require(bool(exists.all()), "the id of a child or of a weight's leaf is out of range")
        return first[places]

    branches = np.flatnonzero(~is_leaf)
    if_true, if_false = (find(trees[branches], children[branches]) for children in (true_ids, false_ids))
    orphans = np.setdiff1d(np.arange(len(ids)), [if_true, if_false])
    roots = orphans[np.unique(trees[orphans], return_index=True)[1]]
    require(len(roots) == len(np.unique(trees)), "a tree has a cycle")
    owners = numbers[find(weight_trees, weight_ids)]
    kept = owners < 0  # some converters give weights to branches too, where no walk ends
    tests = features[branches], modes[branches], thresholds[branches], missing[branches] != 0
    leaves = int(is_leaf.sum()), ~owners[kept], targets[kept], weights[kept]
    return Forest(numbers[roots], *tests, numbers[if_true], numbers[if_false], (), *leaves), base


@operator(domain=DOMAIN)
def TreeEnsembleRegressor(
    x: Value, *, n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **lists: Any
) -> Value:
    forest, base = _listed_forest(lists, "target")
    return transformed(_evaluate(x, forest, n_targets, aggregate_function, base, FLOAT32), post_transform)


@operator(domain=DOMAIN)
def TreeEnsembleClassifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> list[Value]:
    labels = either_list(classlabels_int64s, classlabels_strings, "labels")
    forest, base = _listed_forest(lists, "class")
    if len(labels) != 2 or forest.targets.any():
        return classified(_evaluate(x, forest, len(labels), "SUM", base, FLOAT32), labels, post_transform)
    # Converters give two classes one score, which is the second class's: either its probability or its margin.
    is_probability = post_transform in ("NONE", "PROBIT") and bool(np.all(forest.weights >= 0))
    require(len(base) <= 2, "it has {0} base values for 2 classes", len(base))
    return classified(_evaluate(x, forest, 1, "SUM", base[:1], FLOAT32), labels, post_transform, float(is_probability))
