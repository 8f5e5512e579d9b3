from dataclasses import replace

import pytest

import sharded as sh
from sharded.fft import fibers
from sharded.linalg import local
from sharded.planner import planner
from sharded.stages import tuning
from tests.harness import SETTINGS
from tests.s3 import Bucket, server

# On a busy machine any thread may seem slow, and a block that is taken for that can cost a request or a chunk more.
tuning.TUNING = replace(tuning.TUNING, lag_s=10)


@pytest.fixture(scope="module", autouse=True)
def _leave_no_runtime():
    """So that no file depends on the one before it."""
    yield
    sh.shutdown()


@pytest.fixture
def put():
    """Three local devices with tiny blocks, and the function that splits an array's rows over them."""
    return SETTINGS["uneven"].start()


@pytest.fixture
def stopped():
    """For a test that calls `sh.init` itself."""
    sh.shutdown()
    yield
    sh.shutdown()


@pytest.fixture
def plans(monkeypatch):
    """A list that gains an item for each plan that is made."""
    made, plan = [], planner._plan
    monkeypatch.setattr(planner, "_plan", lambda *arguments: made.append(None) or plan(*arguments))
    return made


@pytest.fixture
def cut_up(stopped, monkeypatch):
    """No device takes whole a matrix of more than 48 doubles, or a fiber of more than 32 elements."""
    monkeypatch.setattr(local, "largest_matrix", lambda limits: 384)
    monkeypatch.setattr(fibers, "FIBERS_IN_MEMORY", 1 << 60)


@pytest.fixture(scope="session")
def s3_port():
    with server() as port:
        yield port


@pytest.fixture
def s3(s3_port):
    """An empty bucket on loopback, whose requests can be counted, delayed and spoilt."""
    bucket = Bucket(s3_port)
    yield bucket
    bucket.close()
