"""Every row of the case table, on Ray actors."""

import pytest

from tests.harness import ON_RAY, all_cases, check_case

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    check_case(CASES[name], ON_RAY)
