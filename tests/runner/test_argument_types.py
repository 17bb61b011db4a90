"""An argument of the wrong type raises `InputError`."""

import numpy as np
import pytest

import harness
from support import NearestMean

DATA = (np.random.default_rng(0).random((40, 8, 8)), np.arange(40) % 2)


@pytest.mark.parametrize("name", ["method", "time", "new_classes", "shots", "split", "preset", "settings", "results"])
def test_compare_rejects_a_wrong_type(name, tmp_path):
    with pytest.raises(harness.InputError):
        harness.compare(DATA, **{"method": NearestMean, "results": tmp_path} | {name: object()})


@pytest.mark.parametrize("name", ["preset", "results"])
def test_evaluate_rejects_a_wrong_type(name):
    with pytest.raises(harness.InputError):
        harness.evaluate("ssl", NearestMean, **{name: 3})


@pytest.mark.parametrize("name", ["load", "read_records", "read_benchmarks", "Folder"])
def test_path_of_a_wrong_type_is_rejected(name):
    with pytest.raises(harness.InputError, match="Expected a path"):
        getattr(harness, name)(3)
