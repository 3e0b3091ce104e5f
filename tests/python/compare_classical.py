"""Checks scikit-learn, XGBoost and LightGBM exports against ONNX Runtime. Usage: compare_classical.py HOST:PORT"""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
import xgboost
from beside_onnxruntime import Array, Case, check_all
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import compose, ensemble, impute, linear_model, naive_bayes, neural_network, preprocessing, svm, tree
from sklearn.pipeline import make_pipeline

RANDOM = np.random.default_rng(0)


def features(rows: int, missing: float = 0) -> Array:
    """The last of six columns holds categories."""
    x = RANDOM.normal(size=(rows, 6)).astype(np.float32)
    x[:, 5] = RANDOM.integers(0, 8, rows)
    x[:, :5][RANDOM.random((rows, 5)) < missing] = np.nan
    return x


X, HOLED = features(200), features(200, missing=0.1)


def targets(x: Array) -> dict[str, Array]:
    x = np.nan_to_num(x, nan=1)
    value = x[:, 0] - x[:, 1] * x[:, 2] + x[:, 5] % 3 - 1
    return {"value": value, "two": (value > 0).astype(int), "three": np.digitize(value, [-1, 1])}


def exported(name: str, estimator: Any, y: Array, x: Array = X, holds: str = "", **options: Any) -> Case:
    estimator.fit(x, y)
    missing = float(np.isnan(x).mean())
    requests = [{"X": features(rows, missing).astype(x.dtype)} for rows in (1, 43)]
    model = skl2onnx.to_onnx(estimator, x[:1], **options)
    # A linear kernel's terms are large and cancel, and both runtimes round each to FP32.
    return Case(
        name,
        model,
        requests,
        1e-3 if name == "svr-linear" else 1e-4,
        holds,
        steps="Forest" if "TreeEnsemble" in holds else "",
    )


def classifiers() -> Iterator[Case]:
    y = targets(X)
    labels = {"two": y["two"], "three": y["three"] * 10, "words": np.array(["low", "mid", "high"])[y["three"]]}
    labels["yes-no"] = np.array(["no", "yes"])[y["two"]]
    for kind, label in labels.items():
        for name, estimator, holds in [
            ("tree", tree.DecisionTreeClassifier(random_state=0), "TreeEnsembleClassifier ZipMap"),
            (
                "forest",
                ensemble.RandomForestClassifier(9, min_samples_leaf=3, random_state=0),
                "TreeEnsembleClassifier",
            ),
            ("boosted", ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0), "TreeEnsembleClassifier"),
            ("logistic", linear_model.LogisticRegression(), "LinearClassifier ZipMap"),
            ("linear-svc", svm.LinearSVC(), "LinearClassifier"),
            ("svc", svm.SVC(), "SVMClassifier"),
            ("calibrated-svc", svm.SVC(kernel="poly", probability=True, random_state=0), "SVMClassifier"),
        ]:
            yield exported(f"{name}-{kind}", estimator, label, holds=holds)
    yield exported("bayes", naive_bayes.GaussianNB(), labels["words"], holds="ArrayFeatureExtractor")
    yield exported("perceptron", neural_network.MLPClassifier([8], max_iter=5, random_state=0), labels["words"])
    raw: dict[str, Any] = {"options": {"raw_scores": True, "zipmap": False}}
    yield exported("raw-scores", ensemble.GradientBoostingClassifier(n_estimators=9), labels["two"], **raw)


def regressors() -> Iterator[Case]:
    y = targets(X)["value"]
    both, trees = np.stack([y, X[:, 3]], axis=1), "TreeEnsembleRegressor"
    yield exported("forest", ensemble.RandomForestRegressor(9, random_state=0), y, holds=trees)
    yield exported("two-targets", ensemble.ExtraTreesRegressor(9, random_state=0), both, holds=trees)
    yield exported("boosted", ensemble.GradientBoostingRegressor(n_estimators=20, random_state=0), y, holds=trees)
    yield exported(
        "isolation", ensemble.IsolationForest(n_estimators=3, random_state=0), y, target_opset={"": 21, "ai.onnx.ml": 3}
    )
    yield exported("ridge", linear_model.Ridge(), both, holds="LinearRegressor")
    yield exported("one-class", svm.OneClassSVM(), y, holds="SVMRegressor")
    for kernel in ("linear", "poly", "rbf", "sigmoid"):
        yield exported(f"svr-{kernel}", svm.SVR(kernel=kernel, coef0=0.5), y, holds="SVMRegressor")


def doubles() -> Iterator[Case]:
    """NumPy's default type gives exports that ONNX Runtime refuses."""
    y, wide = targets(X), X.astype(float)
    forest, logistic = ensemble.RandomForestRegressor(9, random_state=0), linear_model.LogisticRegression()
    yield replace(
        exported("wide-forest", forest, y["value"], wide), oracle=lambda feeds: [forest.predict(feeds["X"])[:, None]]
    )
    case = exported("wide-logistic", logistic, y["three"], wide)
    yield replace(case, oracle=lambda feeds: [logistic.predict(feeds["X"]), logistic.predict_proba(feeds["X"])])


def pipelines() -> Iterator[Case]:
    y = targets(HOLED)["three"]
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = compose.make_column_transformer((numbers, [0, 1, 2]), (encoder, [5]))
    yield exported("columns", make_pipeline(columns, linear_model.LogisticRegression()), y, HOLED, "Imputer Scaler")
    for norm in ("max", "l1", "l2"):
        yield exported(f"normalizer-{norm}", preprocessing.Normalizer(norm), y, holds="Normalizer")
    yield exported("binarizer", preprocessing.Binarizer(threshold=0.5), y, holds="Binarizer")

    words = np.array([["red", "small"], ["blue", "large"], ["grün", "small"]], object)
    unknown = np.array([["grün", "large"], ["pink", "small"]], object)
    ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    for holds, transformer in [("OneHotEncoder", encoder), ("LabelEncoder", ordinal)]:
        inputs = [("X", skl2onnx.common.data_types.StringTensorType([None, 2]))]
        yield Case(
            holds, skl2onnx.convert_sklearn(transformer.fit(words), initial_types=inputs), [{"X": unknown}], holds=holds
        )


def boosters() -> Iterator[Case]:
    inputs = [("X", FloatTensorType([None, 6]))]
    requests = [{"X": features(rows, missing=0.1)} for rows in (1, 43)]
    settings: dict[str, Any] = {"n_estimators": 12, "n_jobs": 1}
    for kind, y in targets(HOLED).items():
        trees = (xgboost.XGBRegressor if kind == "value" else xgboost.XGBClassifier)(**settings).fit(HOLED, y)
        yield Case(
            f"xgboost-{kind}", onnxmltools.convert_xgboost(trees, initial_types=inputs), requests, steps="Forest"
        )
        trees = (lightgbm.LGBMRegressor if kind == "value" else lightgbm.LGBMClassifier)(
            min_child_samples=3, min_data_per_group=3, verbose=-1, **settings
        ).fit(HOLED, y, categorical_feature=[5])
        yield Case(
            f"lightgbm-{kind}", onnxmltools.convert_lightgbm(trees, initial_types=inputs), requests, steps="Forest"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    check_all(sys.argv[1], [classifiers, regressors, doubles, pipelines, boosters])
