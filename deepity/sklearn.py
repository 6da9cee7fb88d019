"""Predictive coding networks as scikit-learn estimators."""

# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from deepity.errors import one_of, real_number, whole_number
from deepity.layers import GeLU, HardTanH, Layer, LeakyReLU, Linear, ReLU, Sigmoid, TanH
from deepity.networks.pcn import PCN
from deepity.training.fit import History
from deepity.training.lr_schedules import LRSchedule

__all__ = ["PCNClassifier", "PCNRegressor"]

ACTIVATIONS = {
    "relu": ReLU(),
    "tanh": TanH(),
    "sigmoid": Sigmoid(),
    "gelu": GeLU(),
    "leaky_relu": LeakyReLU(),
    "hard_tanh": HardTanH(),
}


class _PCNEstimator(BaseEstimator):
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str | Layer = "relu",
        *,
        epochs: int = 200,
        tol: float = 1e-4,
        patience: int | None = 10,
        batch_size: int = 32,
        steps: int | None = None,
        learning_rate: float = 1e-3,
        lr_schedule: str | LRSchedule | None = None,
        inference_rate: float | None = None,
        optimizer: Any = "ADAMW",
        lmbda: float = 0.0,
        options: Mapping[str, Any] | None = None,
        schedule: str = "tree",
        device: Any = "cpu",
        dtype: str = "float32",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.epochs = epochs
        self.tol = tol
        self.patience = patience
        self.batch_size = batch_size
        self.steps = steps
        self.learning_rate = learning_rate
        self.lr_schedule = lr_schedule
        self.inference_rate = inference_rate
        self.optimizer = optimizer
        self.lmbda = lmbda
        self.options = options
        self.schedule = schedule
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.verbose = verbose

    def _fit(self, X: Any, Y: Any, outputs: int, **defaults: Any) -> Self:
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
        real_number("tol", self.tol)
        if self.patience is not None:
            whole_number("patience", self.patience)
        network = PCN(
            self._layers(X.shape[1], outputs),
            schedule=self.schedule,
            device=self.device,
            dtype=self.dtype,
            batch_size=self.batch_size,
        ).configure(**{**defaults, **options, **(self.options or {})})
        history = network.fit(
            X,
            Y,
            self.epochs,
            self.steps,
            lr_schedule=self.lr_schedule,
            callbacks=[self._has_stalled],
            progress=bool(self.verbose),
            parallel=False,
        )
        self.network_, self.energy_curve_ = network, history["energy"]
        self.n_iter_ = len(self.energy_curve_)
        return self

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
        return validate_data(self, *arrays, **checks)

    def _outputs(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        return np.asarray(self.network_.predict(X), np.float64)


class PCNClassifier(ClassifierMixin, _PCNEstimator):
    """A dense predictive coding network with a cross-entropy output.

    Training ends after `epochs`, or once `patience` epochs have not lowered the energy by `tol`.
    `options` holds any other arguments of `PCN.configure`. The fitted `PCN` is `network_`.

    >>> PCNClassifier(learning_rate=0.1, random_state=0).fit([[0], [1]], ["a", "b"]).predict([[1]])
    array(['b'], dtype='<U1')
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes[0]}, but needs at least two.")
        self._fit(X, indices, len(classes), use_cross_entropy=True)
        self.classes_ = classes
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        best = self._outputs(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        # Squared-error outputs may be negative, and float32 ones sum to 1 only roughly.
        scores = np.maximum(self._outputs(X), np.finfo(np.float32).tiny)
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))


class PCNRegressor(RegressorMixin, _PCNEstimator):
    """A dense predictive coding network that learns standardised targets, one or several.

    It has the parameters and fitted attributes of `PCNClassifier`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        scaler = StandardScaler().set_output(transform="default")
        targets = scaler.fit_transform(y.reshape(len(y), -1).astype(np.float64))
        self._fit(X, targets, targets.shape[1])
        self._scaler, self._target_shape = scaler, y.shape[1:]
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        outputs = self._outputs(X)
        return np.reshape(self._scaler.inverse_transform(outputs), (-1, *self._target_shape))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
