import numpy as np
import pytest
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
    assert sum(result["status"] == "passed" for result in results) > 45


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
