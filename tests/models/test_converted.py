"""Models as scikit-learn, LightGBM and XGBoost fit them and their converters write them, against ONNX Runtime."""

import pickle

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from onnx_cases import assert_matches
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common import data_types as types
from sklearn import compose, decomposition, ensemble, impute, linear_model, naive_bayes, neighbors, neural_network, svm
from sklearn import preprocessing as prepare
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.pipeline import make_pipeline
from support import peer

import bbrt

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((300, 6), np.float32)
SCORE = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.standard_normal(300) / 3
TARGETS = {"two": (SCORE > 0) * 5 + 2, "named": np.array(["a", "b", "c"])[np.digitize(SCORE, [-0.5, 0.5])]}
TEXTS = np.array(
    ["The cat sat on the mat.", "A dog, a cat; the DOG!", "", "caf\xe9 mat 42 sat", "dog sat on a dog"], object
)


def compare(model, feed):
    expected = peer(model, feed)
    compiled = bbrt.compile(model)
    for each in (compiled, pickle.loads(pickle.dumps(compiled))):
        assert_matches(list(each.run(feed).values()), expected, rtol=1e-4, atol=2e-5)


def compare_on_rows(model, x):
    for rows in (x, x[:1]):
        compare(model, {model.graph.input[0].name: rows})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(loss="log_loss", random_state=0),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(kernel="poly", coef0=1.0),
        svm.SVC(kernel="linear", probability=True, random_state=0),
        svm.NuSVC(kernel="sigmoid", gamma=0.05, probability=True, random_state=0),
        ensemble.RandomForestClassifier(11, random_state=0),
        ensemble.ExtraTreesClassifier(7, min_samples_leaf=5, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
        ensemble.AdaBoostClassifier(n_estimators=4, random_state=0),
        ensemble.BaggingClassifier(n_estimators=3, max_features=4, random_state=0),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(),
        neural_network.MLPClassifier(8, max_iter=20, random_state=0),
    ],
    ids=str,
)
def test_classifiers(estimator, target):
    compare_on_rows(to_onnx(estimator.fit(X, TARGETS[target]), X[:1]), X)


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.Ridge(),
        svm.SVR(),
        svm.LinearSVR(),
        svm.OneClassSVM(nu=0.3),
        ensemble.RandomForestRegressor(5, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=9),
        ensemble.IsolationForest(n_estimators=3, random_state=0),
        make_pipeline(prepare.RobustScaler(), decomposition.PCA(3), prepare.PolynomialFeatures(), prepare.Normalizer()),
        make_pipeline(prepare.MinMaxScaler(), prepare.Normalizer("l1"), prepare.Binarizer(threshold=0.2)),
        prepare.KBinsDiscretizer(3, encode="onehot-dense"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors_and_transformers(estimator):
    compare_on_rows(to_onnx(estimator.fit(X, SCORE), X[:1], target_opset={"": 18, "ai.onnx.ml": 3}), X[::-1] * 1.01)


def test_string_columns_and_missing_values():
    colours = RANDOM.choice(["red", "green", "blue"], (300, 1)).astype(object)
    feed = {"size": np.where(X[:, 3:4] > 1, np.nan, X[:, :1]), "colour": colours.copy(), "shade": colours[::-1]}
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), prepare.StandardScaler()), [0]),
        (prepare.OneHotEncoder(handle_unknown="ignore"), [1]),
        (prepare.OrdinalEncoder(), [2]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    pipeline.fit(np.hstack(list(feed.values())), TARGETS["named"])
    inputs = [(name, (types.FloatTensorType if name == "size" else types.StringTensorType)([None, 1])) for name in feed]
    feed["colour"][0] = "mauve"
    compare(convert_sklearn(pipeline, initial_types=inputs), feed)


@pytest.mark.parametrize(
    ("vectorizer", "options"),
    [
        (text.TfidfVectorizer(ngram_range=(1, 2)), {}),
        (text.CountVectorizer(stop_words=["the", "on"]), {}),
        (text.CountVectorizer(analyzer="char", ngram_range=(1, 2)), {}),
        (text.TfidfVectorizer(sublinear_tf=True), {"separators": [" ", "[.,;!]"]}),
    ],
)
def test_text(vectorizer, options):
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(TEXTS, [0, 1, 0, 0, 1])
    inputs, options = [("x", types.StringTensorType([None]))], {id(vectorizer): options | {"locale": "C.UTF-8"}}
    compare(convert_sklearn(pipeline, initial_types=inputs, options=options), {"x": TEXTS})


def test_dictionaries():
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(
        [{"a": 1}, {"b": 2, "c": 1}], [0, 1]
    )
    inputs = [("x", types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1])))]
    compare(convert_sklearn(pipeline, initial_types=inputs), {"x": {"c": 2.0, "a": -1.0, "z": 3.0}})


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_boosted_trees_with_missing_values_and_categories(library, classes):
    x = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
    x[:, 5] = RANDOM.integers(0, 12, len(x))
    score = SCORE + 2 * (x[:, 5] % 3 == 0)
    y = np.digitize(score, [0.5, 1.5][: classes - 1]) if classes else score
    if library == "lightgbm":
        kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
        fitted = kind(n_estimators=12, n_jobs=1, verbose=-1, min_data_per_group=5).fit(x, y, categorical_feature=[5])
    else:
        fitted = (xgboost.XGBClassifier if classes else xgboost.XGBRegressor)(n_estimators=12, n_jobs=1).fit(x, y)
    inputs = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, 6]))]
    compare_on_rows(getattr(onnxmltools, f"convert_{library}")(fitted, initial_types=inputs), x)
