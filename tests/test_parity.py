"""Every row of the case table, on every local setting."""

import pytest

from tests.harness import SETTINGS, all_cases, check_case

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setting", SETTINGS, scope="module")
def test_agrees_with_numpy(setting, name):
    check_case(CASES[name], SETTINGS[setting], shards=setting == "uneven")
