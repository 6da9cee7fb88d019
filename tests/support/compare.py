import numpy as np

TOLERANCE = {"float32": 3e-5, "float64": 1e-11}


def assert_close(actual, expected, tolerance=1e-11, key="It"):
    """Compare arrays, or dicts of them, key by key: each relative to its own size."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], tolerance, name)
        return
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape, key
    # hypot, since the square of a tiny gradient would round to zero.
    error, size = (np.hypot.reduce(x.ravel(), initial=0.0) for x in (actual - expected, expected))
    assert error <= tolerance * size, f"{key} is off by {error:.3g} in {size:.3g}"


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=str(key))
