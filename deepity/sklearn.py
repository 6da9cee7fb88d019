"""Predictive coding networks as scikit-learn estimators."""

# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from deepity.errors import listed, one_of, real_number, whole_number
from deepity.layers import GeLU, HardTanH, Layer, LeakyReLU, Linear, ReLU, Sigmoid, TanH
from deepity.networks.pcn import PCN
from deepity.runtime.sample_weights import checked_weights
from deepity.training.fit import History
from deepity.training.lr_schedules import LRSchedule
from deepity.training.sources import Rows, Source

__all__ = ["PCNClassifier", "PCNRegressor"]

ACTIVATIONS = {
    "relu": ReLU(),
    "tanh": TanH(),
    "sigmoid": Sigmoid(),
    "gelu": GeLU(),
    "leaky_relu": LeakyReLU(),
    "hard_tanh": HardTanH(),
}
MOST_COPIES = 10  # of a row with a large weight, in one epoch


class _Order(NamedTuple):
    """The rows of an epoch, before they are shuffled; and unless they all count alike, how much."""

    rows: Rows
    weights: NDArray[np.float64] | None


def _order(X: Any, Y: Any, sample_weight: Any) -> _Order:
    """In small batches, a weight of 3 trains as three rows do only if the row comes three times,
    and the rows are in an order that depends on their values alone."""
    mix = np.random.default_rng(0).random(X.shape[1])
    values = X @ mix if issparse(X) else np.einsum("ij,j->i", X, mix)
    rows = np.lexsort([*Y.reshape(len(Y), -1).T, values])
    if sample_weight is None:
        return _Order(rows, None)
    weights = checked_weights(sample_weight, len(rows)).astype(np.float64)[rows, 0]
    if not weights.any():
        raise ValueError("sample_weight must have at least one number that is not zero.")
    copies = np.minimum(np.ceil(weights), MOST_COPIES).astype(np.int64)
    each = np.repeat(weights, copies) / np.repeat(copies, copies)
    return _Order(np.repeat(rows, copies), each / each.mean() if np.ptp(each) else None)


class _Rows(Source):
    """Some rows of an X that is only ever copied, or made dense, a batch at a time."""

    def __init__(self, X: Any, Y: Any, rows: Rows) -> None:
        self.X, self.Y, self.rows = X, Y, rows

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, rows: Iterable[Rows], seed: int) -> Iterator[tuple[Any, Any]]:
        for chosen in (self.rows[numbers] for numbers in rows):
            X = self.X[chosen]
            yield X.toarray() if issparse(X) else X, None if self.Y is None else self.Y[chosen]


@dataclass(eq=False, repr=False)
class _PCNEstimator(BaseEstimator):
    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: str | Layer = "relu"
    _: KW_ONLY
    epochs: int = 200
    tol: float = 1e-4
    patience: int | None = 10
    batch_size: int = 32
    steps: int | None = None
    learning_rate: float = 1e-3
    lr_schedule: str | LRSchedule | None = None
    inference_rate: float | None = None
    optimizer: Any = "ADAMW"
    lmbda: float = 0.0
    options: Mapping[str, Any] | None = None
    schedule: str = "tree"
    device: Any = "cpu"
    dtype: str = "float32"
    random_state: Any = None
    verbose: bool = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _train(self, network: PCN, X: Any, Y: Any, order: _Order, is_partial: bool) -> Self:
        real_number("tol", self.tol)
        if self.patience is not None:
            whole_number("patience", self.patience)
        if is_partial and self.lr_schedule is not None:
            raise ValueError(
                "lr_schedule needs fit, since partial_fit cannot know how much is left."
            )
        network.set_learning_rate(self.learning_rate)
        is_copied = not issparse(X) and len(order.rows) <= len(X)
        history = network.fit(
            *((X[order.rows], Y[order.rows]) if is_copied else (_Rows(X, Y, order.rows),)),
            epochs=1 if is_partial else self.epochs,
            steps=self.steps,
            batch_size=self.batch_size,
            sample_weight=order.weights,
            lr_schedule=self.lr_schedule,
            callbacks=[self._has_stalled],
            progress=bool(self.verbose),
            parallel=False,
        )
        before = self.energy_curve_ if network is getattr(self, "network_", None) else []
        self.energy_curve_: list[float] = [*before, *history["energy"]]
        self.network_ = network
        self.n_iter_ = len(self.energy_curve_)
        return self

    def _new_network(self, outputs: int, energy: str | None = None, **defaults: Any) -> PCN:
        options = {
            "learning_rate": self.learning_rate,
            "inference_rate": self.inference_rate,
            "optimizer": self.optimizer,
            "lmbda": self.lmbda,
            "seed": check_random_state(self.random_state).randint(2**31 - 1),
        }
        if repeated := sorted(options.keys() & (self.options or {})):
            name = repeated[0].replace("seed", "random_state")
            raise ValueError(f"Give {repeated[0]} as the parameter {name}=, not within options.")
        names = "schedule", "device", "dtype", "batch_size"
        settings = {name: getattr(self, name) for name in names}
        network = PCN(self._layers(self.n_features_in_, outputs), **settings)
        if energy:
            graph, wiring = network.graph, network.wiring
            (output,) = wiring.outputs
            graph.nodes[output] = replace(graph.nodes[output], energy=energy)
            network = PCN(graph, inputs=wiring.inputs, outputs=output, **settings)
        return network.configure(**{**defaults, **options, **(self.options or {})})

    def _layers(self, inputs: int, outputs: int) -> list[Layer]:
        activation = self.activation
        if not isinstance(activation, Layer):
            activation = ACTIVATIONS[one_of("activation", activation, ACTIVATIONS)]
        sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        widths = [inputs, *(whole_number("A hidden layer's size", n) for n in sizes), outputs]
        return [x for m, n in pairwise(widths) for x in (activation, Linear(m, n))][1:]

    def _has_stalled(self, network: Any, history: History) -> bool:
        energies = history["energy"]
        if self.patience is None or len(energies) <= self.patience:
            return False
        before, since = energies[: -self.patience], energies[-self.patience :]
        return bool(min(since) > min(before) - self.tol)

    def _validated(self, *arrays: Any, **checks: Any) -> Any:
        """scikit-learn's checks drop a mask, and keep the values under it."""
        for what, array in zip("Xy", arrays, strict=False):
            if np.ma.is_masked(array):
                raise ValueError(f"{what} has masked values. Fill them in, or drop their rows.")
        return validate_data(self, *arrays, accept_sparse="csr", **checks)

    def _outputs(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        rows = _Rows(X, None, np.arange(X.shape[0])) if issparse(X) else X
        return np.asarray(self.network_.predict(rows), np.float64)


class PCNClassifier(ClassifierMixin, _PCNEstimator):
    """A dense predictive coding network with a cross-entropy output; or for a y with a column of
    0s and 1s for each label, a Bernoulli one.

    Training ends after `epochs`, or once `patience` epochs have not lowered the energy by `tol`.
    `options` holds any other arguments of `PCN.configure`. The fitted `PCN` is `network_`.

    >>> PCNClassifier(learning_rate=0.1, random_state=0).fit([[0], [1]], ["a", "b"]).predict([[1]])
    array(['b'], dtype='<U1')
    """

    _label_type: np.dtype[Any] | None  # of a y that has a column for each label

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._labelled(X, y, reset=True)
        return self._fit(X, y, sample_weight, unique_labels(y), is_partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The first call needs all the `classes` that may come."""
        is_first = not hasattr(self, "network_")
        X, y = self._labelled(X, y, reset=is_first)
        if classes is None and is_first and y.ndim == 1:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if is_first:
            classes = unique_labels(y if classes is None else classes)
        elif classes is None or np.array_equal(unique_labels(classes), self.classes_):
            classes = self.classes_
        else:
            raise ValueError(f"classes must be the first call's: {listed(self.classes_.tolist())}.")
        return self._fit(X, y, sample_weight, classes, is_partial=True)

    def predict(self, X: Any) -> NDArray[Any]:
        outputs = self._outputs(X)
        if self._label_type is not None:
            return (outputs > 0.5).astype(self._label_type)
        return np.asarray(self.classes_[outputs.argmax(axis=1)])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        # Squared-error outputs may be negative, and float32 ones sum to 1 only roughly.
        scores = np.maximum(self._outputs(X), np.finfo(np.float32).tiny)
        if self._label_type is not None:
            return np.minimum(scores, 1 - np.finfo(np.float32).epsneg)
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _labelled(self, X: Any, y: Any, reset: bool) -> tuple[Any, NDArray[Any]]:
        X, y = self._validated(X, y, multi_output=True, reset=reset)
        y = y.toarray() if issparse(y) else y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        if y.ndim > 1 and not np.isin(y, (0, 1)).all():
            raise ValueError(
                "A y of several columns must hold only 0s and 1s, with a column for each label. "
                "For several sets of classes, use sklearn.multioutput.MultiOutputClassifier."
            )
        return X, y

    def _fit(self, X: Any, y: Any, weights: Any, classes: Any, is_partial: bool) -> Self:
        is_multi_label, goes_on = y.ndim > 1, is_partial and hasattr(self, "network_")
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes[0]}, but needs at least two.")
        if goes_on and is_multi_label != (self._label_type is not None):
            raise ValueError("y must have a column for each label in every call, or in none.")
        if not is_multi_label and (new := sorted({*y.tolist()} - {*classes.tolist()})):
            raise ValueError(f"y has labels that are not among the classes: {listed(new)}.")
        if goes_on:
            network = self.network_
        elif is_multi_label:
            network = self._new_network(len(classes), "bernoulli")
        else:
            network = self._new_network(len(classes), use_cross_entropy=True)
        Y = y if is_multi_label else np.searchsorted(classes, y)
        self._train(network, X, Y, _order(X, Y, weights), is_partial)
        self.classes_, self._label_type = classes, y.dtype if is_multi_label else None
        return self


class PCNRegressor(RegressorMixin, _PCNEstimator):
    """A dense predictive coding network that learns standardised targets, one or several.

    It has the parameters and fitted attributes of `PCNClassifier`.
    """

    _scaler: StandardScaler

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, sample_weight, is_partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The targets are standardised as the first call's were."""
        return self._fit(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any) -> NDArray[np.float64]:
        outputs = self._outputs(X)
        return np.reshape(self._scaler.inverse_transform(outputs), (-1, *self._target_shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit(self, X: Any, y: Any, weights: Any, is_partial: bool) -> Self:
        goes_on = is_partial and hasattr(self, "network_")
        X, y = self._validated(X, y, multi_output=True, y_numeric=True, reset=not goes_on)
        y = y.toarray() if issparse(y) else y
        Y = y.reshape(len(y), -1).astype(np.float64)
        order = _order(X, Y, weights)
        if goes_on:
            return self._train(self.network_, X, self._scaler.transform(Y), order, is_partial)
        scaler = StandardScaler().set_output(transform="default")
        scaler.fit(Y[order.rows], sample_weight=order.weights)
        self._train(self._new_network(Y.shape[1]), X, scaler.transform(Y), order, is_partial)
        self._scaler, self._target_shape = scaler, y.shape[1:]
        return self
