"""Linear models and tree ensembles, fitted on a synthetic table and converted by their usual converters."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.feeds import TABLE_FEATURES
from benchmarks.sources import cached


def _fit(classifier: Any) -> Any:
    """Fit on noisy, non-linear labels, so that trees grow to their full depth."""
    generator = np.random.default_rng(1)
    features = generator.standard_normal((5000, TABLE_FEATURES), dtype=np.float32)
    score = features @ generator.standard_normal(TABLE_FEATURES) + 3 * features[:, 0] * features[:, 1]
    return classifier.fit(features, (score + generator.standard_normal(len(score)) > 0).astype(np.int64))


def _save_scikit_learn(classifier: Any, path: Path) -> None:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType

    inputs = [("x", FloatTensorType([None, TABLE_FEATURES]))]
    onnx.save(convert_sklearn(_fit(classifier), initial_types=inputs, options={"zipmap": False}), path)


def _save_boosted(convert: Any, classifier: Any, path: Path, **options: Any) -> None:
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = convert(_fit(classifier), initial_types=[("x", FloatTensorType([None, TABLE_FEATURES]))], **options)
    # LightGBM's converter declares one label whatever the number of rows.
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    onnx.save(model, path)


@cached
def logreg(path: Path) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    _save_scikit_learn(make_pipeline(StandardScaler(), LogisticRegression()), path)


@cached
def forest(path: Path) -> None:
    from sklearn.ensemble import RandomForestClassifier

    _save_scikit_learn(RandomForestClassifier(n_estimators=100, max_depth=10, random_state=0), path)


@cached
def lightgbm(path: Path) -> None:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm

    classifier = LGBMClassifier(n_estimators=200, num_leaves=63, random_state=0, n_jobs=1, verbose=-1)
    _save_boosted(convert_lightgbm, classifier, path, zipmap=False)


@cached
def xgboost(path: Path) -> None:
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier

    _save_boosted(convert_xgboost, XGBClassifier(n_estimators=200, max_depth=6, random_state=0, n_jobs=1), path)
