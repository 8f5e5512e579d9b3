"""Runs scikit-learn on NumPy arrays and on sharded ones, and prints how each program compares, as JSON.

It needs a process of its own, since SciPy reads SCIPY_ARRAY_API when it is imported.
"""

import json
import traceback

import numpy as np
import sklearn
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import sharded as sh

SPLIT_ABOVE = 512


def standard_scaler(x, y, labels):
    model = StandardScaler().fit(x)
    return model.transform(x), model.mean_, model.scale_, model.inverse_transform(x)


def pca(x, y, labels):
    models = [
        PCA(2, svd_solver="full"),
        PCA(2, svd_solver="covariance_eigh", whiten=True),
        PCA(2, svd_solver="randomized", power_iteration_normalizer="QR", iterated_power=1, random_state=0),
    ]
    return [part for model in models for part in (model.fit_transform(x), model.components_, model.score_samples(x))]


def ridge(x, y, labels):
    model = Ridge(solver="svd").fit(x, y)
    return model.predict(x), model.coef_, model.score(x, y)


def logistic_regression(x, y, labels):
    models = [LogisticRegression(C=0.05).fit(x, target) for target in (labels, labels % 2)]
    return [part for model in models for part in (model.predict_proba(x), model.predict(x), model.coef_)]


def linear_discriminant_analysis(x, y, labels):
    model = LinearDiscriminantAnalysis().fit(x, labels)
    return model.predict_proba(x), model.predict(x), model.transform(x)


def split(x, y, labels):
    return train_test_split(x, y, random_state=0) + train_test_split(x, labels, stratify=labels, random_state=0)


def regression_metrics(x, y, labels):
    names = ["r2_score", "mean_squared_error", "mean_absolute_error", "explained_variance_score", "max_error"]
    return [metrics.pairwise.euclidean_distances(x, x[:5])] + [getattr(metrics, name)(y, x[:, 0]) for name in names]


def classification_metrics(x, y, labels):
    guesses = (labels + (y > 1)) % 3
    return [
        metrics.accuracy_score(labels, guesses),
        metrics.f1_score(labels, guesses, average="macro"),
        metrics.precision_score(labels % 2, guesses % 2),
        metrics.recall_score(labels % 2, guesses % 2),
        metrics.confusion_matrix(labels, guesses),
        metrics.log_loss(labels % 2, 1 / (1 + y * y)),
    ]


PROGRAMS = [
    standard_scaler, pca, ridge, logistic_regression, linear_discriminant_analysis, split, regression_metrics,
    classification_metrics,
]  # fmt: skip


def compare(program, inputs):
    """What differs, or None."""
    try:
        for actual, expected in zip(program(*map(sh.asarray, inputs)), program(*inputs), strict=True):
            if np.ndim(expected):
                assert isinstance(actual, sh.Array), type(actual)
                assert actual.nbytes <= SPLIT_ABOVE or not actual.is_fully_replicated, actual.shape
            np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-6, atol=1e-8)
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 101)
    x = rng.normal(size=(101, 4)) * [3, 2, 1, 0.5] + labels[:, None] * [1, 0, -1, 0]
    y = x @ rng.normal(size=4) + rng.normal(size=101)
    with sh.init(3, backend="local", split_above=SPLIT_ABOVE):
        print(json.dumps({program.__name__: compare(program, (x, y, labels)) for program in PROGRAMS}))
