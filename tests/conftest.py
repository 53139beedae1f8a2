import functools
import gc
import os

import pytest
from models import make, tokens

import graphopt


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share built models go to one worker."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("compiled" if "compiled" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache. Workers share one."""
    own = tmp_path_factory.getbasetemp()
    os.environ["GRAPHOPT_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture(autouse=True)
def frozen_heap():
    """Or each collection would walk all the objects that imports and shared models hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def compiled():
    """A tiny model by name, its input maker, and its compiled form. Shared, so no test may change them."""

    @functools.cache
    def build(name, exact=True):
        model, inputs = make(name)
        samples = [inputs([7, 3, 11, 19], seed=seed) for seed in range(4)]
        return model, inputs, graphopt.optimize(model, samples, passes=[] if exact else None)

    return build


@pytest.fixture(scope="session")
def classifier(compiled):
    return compiled("distilbert", exact=False)[2]


@pytest.fixture
def saved(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def batch():
    return tokens([9, 4, 13])
