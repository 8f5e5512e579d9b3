"""Every row of the case table, on every local setting."""

import pytest

from tests.harness import ON_DRIVER, SETTINGS, all_cases, check_case, counted, normal

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setting", SETTINGS, scope="module")
def test_agrees_with_numpy(setting, name):
    check_case(CASES[name], SETTINGS[setting], shards=setting == "uneven")


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy_on_the_driver(name):
    for _ in range(5):  # the last time, functions are remembered
        check_case(CASES[name], ON_DRIVER)


def test_the_spilling_setting_keeps_no_block_in_memory():
    put, value = SETTINGS["tiles_spilling"].start(), normal(4, 6)
    assert counted(lambda: (put(value) * 2).block_until_ready().sum().item()).bytes_spilled > value.nbytes
