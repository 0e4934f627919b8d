import gc
import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest

import moose_py as pm


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all that the tests import
    gc.set_threshold(50_000)


@pytest.fixture
def rng():
    return np.random.default_rng(20260101)


@pytest.fixture
def local():
    with pm.LocalMooseRuntime(["alice", "bob", "carole"]) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def storage_folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp(name) for name in ("alice", "bob", "carole")}


@pytest.fixture(scope="session")
def workers(storage_folders):
    with pm.LocalWorkers(storage=storage_folders) as processes:
        yield processes


@pytest.fixture
def remote(workers):
    with pm.GrpcMooseRuntime(workers.addresses) as runtime:
        yield runtime
