"""scikit-learn's estimators as bytes, through skops. Only a fixed list of types is ever loaded."""

from typing import Any

import numpy as np
lazy from skops import io as skops_io

# What fitted estimators hold besides the types that skops trusts, which are scikit-learn's public estimators.
_TRUSTED_NAMES_BY_MODULE = {
    "sklearn.calibration": ("_CalibratedClassifier", "_SigmoidCalibration", "_TemperatureScaling"),
    "sklearn.ensemble._hist_gradient_boosting.predictor": ("TreePredictor",),
    "sklearn.feature_selection._univariate_selection": ("chi2", "f_classif"),
    "sklearn.gaussian_process._gpc": ("_BinaryGaussianProcessClassifierLaplace",),
    "sklearn.gaussian_process.kernels": ("ConstantKernel", "DotProduct", "Matern", "Product", "RBF", "Sum"),
    "sklearn.metrics._classification": ("accuracy_score", "balanced_accuracy_score", "f1_score", "log_loss"),
    "sklearn.metrics._dist_metrics": tuple(
        f"{name}Distance64" for name in ("Chebyshev", "Euclidean", "Manhattan", "Minkowski")
    ),
    "sklearn.metrics._scorer": ("_PassthroughScorer", "_Scorer"),
    "sklearn.model_selection._split": ("KFold", "LeaveOneOut", "StratifiedKFold"),
    "sklearn.neighbors._ball_tree": ("BallTree",),
    "sklearn.neighbors._kd_tree": ("KDTree",),
    "sklearn.neural_network._stochastic_optimizers": ("AdamOptimizer", "SGDOptimizer"),
    "sklearn.tree._tree": ("Tree",),
    "sklearn.utils._bunch": ("Bunch",),
}
TRUSTED_TYPES = [f"{module}.{name}" for module, names in _TRUSTED_NAMES_BY_MODULE.items() for name in names]


def is_estimator(value: object) -> bool:
    """By name, so that a method that does not use scikit-learn does not import it."""
    return any(base.__module__ == "sklearn.base" for base in type(value).__mro__)


def dump_estimator(value: object) -> bytes:
    """Raise `TypeError` if `load_estimator` would reject the result."""
    content = skops_io.dumps(value)
    if names := [name for name in skops_io.get_untrusted_types(data=content) if name not in TRUSTED_TYPES]:
        raise TypeError(f"it holds {', '.join(names)}")
    return content


def load_estimator(content: bytes) -> object:
    """Raise `TypeError` if `content` names any other type or function, and `ValueError` for an invalid tree."""
    estimator = skops_io.loads(content, trusted=TRUSTED_TYPES)
    _check_trees(estimator, 0, set())
    return estimator


def _check_trees(value: Any, feature_count: int, visited: set[tuple[int, int]]) -> None:
    """scikit-learn follows a tree's indices without bounds checks. `feature_count` is the enclosing estimator's."""
    if (id(value), feature_count) in visited:
        return
    visited.add((id(value), feature_count))
    if type(value).__name__ == "Tree":
        _check_nodes(value.children_left == -1, value.children_left, value.children_right, value.feature, feature_count)
    elif type(value).__name__ == "TreePredictor":
        nodes = value.nodes
        _check_nodes(nodes["is_leaf"] != 0, nodes["left"], nodes["right"], nodes["feature_idx"], feature_count)
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value.flat if isinstance(value, np.ndarray) else value:
            _check_trees(item, feature_count, visited)
    elif not callable(value):
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in attributes.values():
            _check_trees(item, attributes.get("n_features_in_", feature_count), visited)


def _check_nodes(
    is_leaf: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, feature_count: int
) -> None:
    indices = np.flatnonzero(~is_leaf)
    children, features = np.stack([left[indices], right[indices]]), features[indices]
    # A child follows its parent, so every path ends.
    has_valid_children = ((indices < children) & (children < len(is_leaf))).all()
    if not (len(is_leaf) and has_valid_children and ((features >= 0) & (features < feature_count)).all()):
        raise ValueError("a decision tree has a node or feature index that is out of range")
