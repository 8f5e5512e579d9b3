"""Every row of the case table, on Ray actors."""

import pytest

import sharded as sh
from tests.harness import ON_RAY, all_cases, check_case

CASES = all_cases()


@pytest.fixture(scope="module", autouse=True)
def _leave_no_ray_running():
    yield
    sh.shutdown()


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    check_case(CASES[name], ON_RAY)
