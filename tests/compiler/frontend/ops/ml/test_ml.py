import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from onnx_cases import assert_matches
from support import check, kernels_of, normal, parse, peer, single

import bbrt

X = normal(37, 3)
NAMES = np.array([["b", "a"], ["zebra", ""]], object)


def ml(operator, *inputs, outputs=1, version=3, **attributes):
    model, feed = single(operator, inputs, outputs=outputs, domain="ai.onnx.ml", open_axes=True, **attributes)
    next(entry for entry in model.opset_import if entry.domain == "ai.onnx.ml").version = version
    return model, feed


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


def two_trees(prefix, targets, weights, **changes):
    """Tree 7 has two branches, and tree 2 is a leaf. The nodes are listed out of order."""
    return {
        "nodes_treeids": [7, 7, 7, 7, 7, 2],
        "nodes_nodeids": [0, 4, 1, 3, 2, 0],
        "nodes_featureids": [2, 0, 0, 0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", "LEAF", "LEAF", "LEAF", "LEAF"],
        "nodes_values": [0.25, -0.5, 0, 0, 0, 0.0],
        "nodes_truenodeids": [1, 2, 0, 0, 0, 0],
        "nodes_falsenodeids": [4, 3, 0, 0, 0, 0],
        "nodes_missing_value_tracks_true": [0, 1, 0, 0, 0, 0],
        f"{prefix}_treeids": [7, 7, 7, 2],
        f"{prefix}_nodeids": [1, 2, 3, 0],
        f"{prefix}_ids": targets,
        f"{prefix}_weights": weights,
    } | changes


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("x", [np.where(X > 1, np.nan, X), X.astype(np.float64), X[:1]])
def test_tree_regressor(aggregate, x):
    trees = two_trees("target", [0, 0, 0, 1], [1.0, -2, 3, 0.5], base_values=[10.0, 20])
    check(*ml("TreeEnsembleRegressor", x, n_targets=2, aggregate_function=aggregate, **trees))


@pytest.mark.parametrize(
    ("labels", "targets", "weights", "more"),
    [
        ([4, 9], [0] * 4, [0.1, 0.3, 0.7, 0.1], {}),
        ([4, 9], [0] * 4, [-1.0, 0.3, 2, 0.1], {}),
        ([4, 9], [0] * 4, [-1.0, 0.3, 2, 0.1], {"post_transform": "LOGISTIC", "base_values": [-0.5]}),
        (["no", "yes"], [0] * 4, [-1.0, 0.3, 2, 0.1], {"post_transform": "LOGISTIC", "base_values": [0.5]}),
        (["a", "b", "c"], [0, 1, 2, 1], [1.0, 2, 3, 0.5], {"post_transform": "SOFTMAX", "base_values": [1.0, 0, 0]}),
        ([1, 2, 3], [0, 1, 2, 1], [1.0, 2, 3, 0.5], {"post_transform": "SOFTMAX_ZERO"}),
    ],
)
@pytest.mark.parametrize("x", [X, (X * 2).astype(np.int64)])
def test_tree_classifier(labels, targets, weights, more, x):
    more = more | {"classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s": labels}
    model, feed = ml("TreeEnsembleClassifier", x, outputs=2, **two_trees("class", targets, weights, **more))
    assert kernels_of(check(model, feed))[-2:] == ["trees.ensemble", "scores.classify"]


def test_labels_follow_the_scores_where_every_margin_is_positive():
    trees = two_trees("class", [0] * 4, [0.1, 0.1, 0.1, 0.0], classlabels_int64s=[0, 1], post_transform="LOGISTIC")
    scores = 1 / (1 + np.exp(np.float32([[0.1, -0.1]])))
    check(*ml("TreeEnsembleClassifier", X[:1], outputs=2, **trees), expected=[np.array([1]), scores])


def test_a_float64_threshold_between_two_float32s():
    trees = two_trees("target", [0] * 4, [1.0, 2, 2, 0])
    del trees["nodes_values"]
    x = np.float32([[0, 0, 0.1], [0, 0, np.nextafter(np.float32(0.1), 0)]])
    thresholds = from_array(np.array([0.1, 0, 0, 0, 0, 0]))
    model, feed = ml("TreeEnsembleRegressor", x, n_targets=1, nodes_values_as_tensor=thresholds, **trees)
    check(model, feed, expected=[np.float32([[2], [1]])])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [1, 9, 0, 0, 0, 0]}, "id of a child"),
        ({"nodes_truenodeids": [1, 4, 0, 0, 0, 0]}, "cycle"),
        ({"nodes_nodeids": [0, 4, 1, 1, 2, 0]}, "same id"),
        ({"nodes_featureids": [0]}, "differ in length"),
        ({"nodes_featureids": [-1, 0, 0, 0, 0, 0]}, "a feature is out of range"),
        ({"nodes_modes": ["BRANCH"] * 6}, "mode must be one of"),
        ({"target_ids": [0, 0, 0, 1]}, "target is out of range"),
        ({"post_transform": "CUBE"}, "post_transform must be one of"),
        ({"leaves": 3}, "unknown attributes: leaves"),
    ],
)
def test_damaged_trees(changes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(ml("TreeEnsembleRegressor", X, **two_trees("target", [0] * 4, [1.0] * 4, **changes))[0])


def test_rows_that_are_too_short():
    model, _ = ml("TreeEnsembleRegressor", X, **two_trees("target", [0] * 4, [1.0] * 4))
    with pytest.raises(bbrt.InputError, match="reads feature 2, but the input has 2"):
        bbrt.compile(model)(X[:, :2])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tree_ensemble_with_a_set(dtype):
    model, feed = ml(
        "TreeEnsemble",
        np.array([[1], [2], [3], [np.nan]], dtype),
        version=5,
        n_targets=2,
        post_transform=2,
        tree_roots=[0],
        nodes_modes=from_array(np.uint8([6])),
        nodes_featureids=[0],
        nodes_splits=from_array(np.zeros(1, dtype)),
        membership_values=from_array(np.array([3, 1, np.nan], dtype)),
        nodes_truenodeids=[0],
        nodes_trueleafs=[1],
        nodes_falsenodeids=[1],
        nodes_falseleafs=[1],
        leaf_targetids=[0, 1],
        leaf_weights=from_array(np.array([1, -2], dtype)),
    )
    expected = 1 / (1 + np.exp(-np.array([[1.0, 0], [0, -2]] * 2)))
    check(model, feed, expected=[expected.astype(dtype)], tolerance=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("x", [X, X[0], X[:0], (X * 3).astype(np.int32)])
def test_linear_classifier(transform, x):
    weights = {"coefficients": numbers(9), "intercepts": numbers(3), "post_transform": transform}
    check(*ml("LinearClassifier", x, outputs=2, classlabels_strings=["a", "b", "c"], **weights))


def test_one_linear_score_for_two_labels():
    model, feed = ml(
        "LinearClassifier", X, outputs=2, classlabels_ints=[3, 8], coefficients=[1.0, 0, 0], intercepts=[0.0]
    )
    check(model, feed, expected=[np.where(X[:, 0] > 0, 8, 3), X[:, :1] * np.float32([-1, 1])])


def test_linear_regressor():
    check(*ml("LinearRegressor", X, targets=2, coefficients=numbers(6), intercepts=numbers(2)))


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[2, 3], [20, 1, 15, 4]])
@pytest.mark.parametrize("probabilities", [False, True])
def test_support_vector_machines(kernel, counts, probabilities):
    pairs, total = len(counts) * (len(counts) - 1) // 2, sum(counts)
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2], "support_vectors": numbers(3 * total)}
    check(
        *ml(
            "SVMRegressor",
            X,
            n_supports=total,
            coefficients=numbers(total),
            rho=[0.1],
            one_class=probabilities,
            **shared,
        )
    )
    shared |= {"prob_a": [-1.5] * pairs, "prob_b": numbers(pairs, 1)} if probabilities else {}
    shared |= {
        "classlabels_ints": list(range(5, 5 + len(counts))),
        "coefficients": numbers(total * (len(counts) - 1), 2),
    }
    check(*ml("SVMClassifier", X, outputs=2, vectors_per_class=counts, rho=numbers(pairs), **shared), tolerance=1e-4)


def test_support_vector_machines_without_vectors():
    shared = {"rho": [0.5], "kernel_params": [0.0, 0, 0]}
    check(*ml("SVMRegressor", X, coefficients=numbers(3), **shared))
    check(*ml("SVMClassifier", X, outputs=2, coefficients=numbers(9), classlabels_ints=[4, 5, 6], **shared))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Scaler", [X], {"offset": numbers(3), "scale": numbers(3, 1)}),
        ("Scaler", [X.astype(np.float64) + 2**30], {"offset": [2.0**30], "scale": [2.0]}),
        ("Binarizer", [X], {"threshold": 0.5}),
        ("Imputer", [np.where(X > 0, np.nan, X)], {"imputed_value_floats": numbers(3), "replaced_value_float": np.nan}),
        ("Imputer", [np.int64([[1, 2], [2, 3]])], {"imputed_value_int64s": [9], "replaced_value_int64": 2}),
        *(("Normalizer", [X * (X[:, :1] > 0)], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Normalizer", [np.int64([3, -4])], {"norm": "L2"}),
        ("ArrayFeatureExtractor", [X[0], np.int64([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [NAMES, np.int64([1, 1, 0])], {}),
        ("FeatureVectorizer", [X, X, X], {"inputdimensions": [2, 5, 3]}),
        ("OneHotEncoder", [X * 2], {"cats_int64s": [1, -1, 0]}),
        ("OneHotEncoder", [NAMES], {"cats_strings": ["b", "", "a"]}),
        ("CategoryMapper", [NAMES], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3], "default_int64": 5}),
        ("CategoryMapper", [np.int64([3, 4, 7])], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}),
        ("LabelEncoder", [NAMES], {"version": 1, "classes_strings": ["a", "b"]}),
        ("LabelEncoder", [np.int64([1, 2, -1])], {"version": 1, "classes_strings": ["a", "b"]}),
        (
            "LabelEncoder",
            [np.float32([np.nan, 1, 2])],
            {"version": 4, "keys_floats": [2.0, np.nan], "values_strings": ["x", "y"]},
        ),
        ("LabelEncoder", [np.int64([2**60, 2**60 + 1])], {"keys_int64s": [2**60 + 1], "values_floats": [0.5]}),
    ],
)
def test_features(operator, inputs, attributes):
    check(*ml(operator, *inputs, **attributes))


def test_the_last_of_equal_keys_counts():
    check(*ml("LabelEncoder", np.int64([1]), keys_int64s=[1, 1], values_int64s=[5, 6]), expected=[np.int64([6])])


def test_an_unknown_category_can_be_an_error():
    compiled = bbrt.compile(ml("OneHotEncoder", np.int64([1]), cats_int64s=[1, 2], zeros=0)[0])
    assert compiled([2]).tolist() == [[0, 1]] and compiled(np.int64([])).shape == (0, 2)
    with pytest.raises(bbrt.RunError, match="none of the categories"):
        compiled([1, 3])


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [1, 5, 7]}, {"classlabels_strings": ["a", "b", "c"]}])
@pytest.mark.parametrize("x", [X, X[0], X[:0]])
def test_zip_map(labels, x):
    model, feed = ml("ZipMap", x, **labels)
    assert_matches([bbrt.compile(model)(x)], peer(model, feed), rtol=0)


@pytest.mark.parametrize(
    ("kind", "node", "entries", "expected"),
    [
        ("string, float", 'DictVectorizer<string_vocabulary=["a", "b"]>', {"b": 2, "z": 1}, np.float32([[0, 2]])),
        ("int64, string", "DictVectorizer<int64_vocabulary=[4, 2]>", {4: "x"}, np.array([["x", ""]], object)),
        ("int64, float", "CastMap", {9: 1.5, 2: 3}, np.float32([[3, 1.5]])),
        ("int64, float", "CastMap", {}, np.float32([[]])),
        ("int64, float", 'CastMap<cast_to="TO_STRING">', {1: 0.1}, np.array([["0.1"]], object)),
        ("int64, string", 'CastMap<cast_to="TO_INT64", map_form="SPARSE", max_map=3>', {1: "7"}, np.int64([[0, 7, 0]])),
    ],
)
def test_maps(kind, node, entries, expected):
    check(parse(f"(map({kind}) x) => (y) {{ y = ai.onnx.ml.{node}(x) }}"), {"x": entries}, expected=[expected])


def test_a_saved_classifier_keeps_its_string_labels(tmp_path):
    trees = two_trees("class", [0] * 4, [0.1, 0.3, 0.7, 0.1], classlabels_strings=["no", "s\xed"])
    model, feed = ml("TreeEnsembleClassifier", X, outputs=2, **trees)
    model.graph.node.append(
        onnx.helper.make_node("ZipMap", ["y1"], ["z"], domain="ai.onnx.ml", classlabels_strings=["no", "s\xed"])
    )
    model.graph.output[1].name = "z"
    bbrt.compile(model).save(tmp_path / "trees.bbrt")
    assert_matches(list(bbrt.load(tmp_path / "trees.bbrt")(X)), peer(model, feed), rtol=1e-5)
