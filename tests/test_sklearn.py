import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, make_friedman1
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import check_estimator

import deepity as dp
from deepity.sklearn import PCNClassifier, PCNRegressor


@pytest.mark.parametrize("kind", [PCNClassifier, PCNRegressor])
def test_scikit_learns_own_checks_pass_with_the_defaults(kind):
    results = check_estimator(kind(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 55


def test_a_grid_search_over_a_pipeline_is_the_same_in_two_processes():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(MinMaxScaler(), PCNClassifier(epochs=8, random_state=0))
    grid = {"pcnclassifier__learning_rate": [1e-6, 1e-2]}
    alone, apart = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, y) for n in (1, 2))
    assert apart.best_params_ == {"pcnclassifier__learning_rate": 1e-2}
    assert apart.best_score_ == alone.best_score_ > 0.9


def test_the_regressor_learns_targets_of_any_scale():
    X, y = make_friedman1(600, random_state=0)
    X_train, X_test, y_train, y_test = train_test_split(X, 1e6 + 1e3 * y, random_state=0)
    model = PCNRegressor(learning_rate=0.01, epochs=60, random_state=0).fit(X_train, y_train)
    assert model.score(X_test, y_test) > 0.9


def test_the_parameters_reach_the_network():
    X, y = np.eye(6), [0, 1, 2] * 2
    model = PCNClassifier((5, 4), dp.TanH(), epochs=3, schedule="chain", options={"init": "zeros"})
    net = model.fit(X, y).network_
    assert [x.shape for x in net.state_dict().values()][::2] == [(5, 6), (4, 5), (3, 4)]
    assert (net.schedule.name, net.options.init, model.n_iter_) == ("chain", "zeros", 3)
    assert PCNClassifier(tol=10, patience=4).fit(X, y).n_iter_ == 5


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden layer's size"),
        ({"options": {"seed": 1}}, "random_state="),
        ({"options": {"innit": "zeros"}}, "Did you mean 'init'"),
    ],
)
def test_mistakes_are_named(parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PCNRegressor(**parameters).fit(np.eye(3), [1, 2, 3])


@pytest.mark.parametrize("kind", [PCNClassifier, PCNRegressor])
def test_masked_values_are_refused(kind):
    X, y = np.eye(4), np.arange(4) % 2
    fitted = kind(epochs=1).fit(np.ma.array(X), y)
    for call in (fitted.predict, lambda x: fitted.fit(x, y)):
        with pytest.raises(ValueError, match="X has masked values"):
            call(np.ma.masked_equal(X, 1))
    with pytest.raises(ValueError, match="y has masked values"):
        fitted.fit(X, np.ma.array(y, mask=[0, 0, 0, 1]))


X = np.random.default_rng(0).normal(size=(200, 4))
LABELS = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
SMALL = {"hidden_layer_sizes": 8, "learning_rate": 0.03, "epochs": 10, "random_state": 0}


def test_a_sparse_matrix_gives_what_its_array_gives():
    thin = X * (X > 0.5)
    dense, fitted = (PCNClassifier(**SMALL).fit(x, LABELS) for x in (thin, sparse.coo_array(thin)))
    found = fitted.predict_proba(sparse.csc_matrix(thin))
    np.testing.assert_array_equal(found, dense.predict_proba(thin))


def test_each_of_several_labels_has_its_own_probability():
    model = PCNClassifier(**SMALL | {"epochs": 30}).fit(X, sparse.csr_array(X > 0))
    assert model.score(X, X > 0) > 0.9
    assert (model.predict_proba([[2, 2, 2, -2]]).round() == [1, 1, 1, 0]).all()


def test_weights_of_any_size_give_the_weighted_mean():
    x, y = np.ones((2, 1)), [0.0, 10.0]
    for weights in ([0.1, 0.3], [100, 300]):
        model = PCNRegressor((), epochs=300, patience=None, learning_rate=0.03, random_state=0)
        assert model.fit(x, y, weights).predict(x) == pytest.approx([7.5, 7.5], abs=0.01)


@pytest.mark.parametrize(
    ("kind", "y", "first"),
    [(PCNClassifier, LABELS, {"classes": ["c", "a", "b"]}), (PCNRegressor, 50 + X[:, 0], {})],
)
def test_partial_fit_is_one_more_epoch(kind, y, first):
    stepped, whole = kind(**SMALL).partial_fit(X, y, **first), kind(**SMALL).fit(X, y)
    for _ in range(9):
        stepped.partial_fit(X, y)
    assert stepped.energy_curve_ == whole.energy_curve_
    np.testing.assert_array_equal(stepped.predict(X), whole.predict(X))


def test_partial_fit_keeps_to_its_classes():
    with pytest.raises(ValueError, match="classes must be passed on the first call"):
        PCNClassifier().partial_fit(X, LABELS)
    model = PCNClassifier(**SMALL).partial_fit(X[:1], ["c"], classes=["a", "b", "c"])
    assert model.predict_proba(X).shape == (200, 3)
    with pytest.raises(ValueError, match="not among the classes: 'd'"):
        model.partial_fit(X[:1], ["d"])
    with pytest.raises(ValueError, match="classes must be the first call's: 'a', 'b', 'c'"):
        model.partial_fit(X[:1], ["a"], classes=["a", "b"])
