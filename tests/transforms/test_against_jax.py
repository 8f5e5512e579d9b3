import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sharded as sh
from sharded import trees
from tests.harness import use
from tests.transforms import loop_programs, model_programs

pytestmark = pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="needs JAX")


@pytest.fixture(scope="module")
def answers():
    command = [sys.executable, "-m", "tests.transforms.beside_jax"]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE).stdout)


def test_shards_and_result_shardings_are_those_of_explicit_mode(answers):
    assert len(answers["layouts"]) > 500
    assert [row for row in answers["layouts"] if row[1] != row[2]] == []


def test_complex_reductions_and_derivatives_are_jaxs(answers):
    assert len(answers["values"]) == 20
    for name, theirs, ours in answers["values"]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("name", loop_programs.PROGRAMS)
def test_loops_and_branches_are_jaxs(answers, form, name):
    check_program(answers, name, *loop_programs.PROGRAMS[name])


@pytest.mark.parametrize("name", model_programs.PROGRAMS)
def test_parts_of_models_are_jaxs(answers, name):
    use(3)
    check_program(answers, name, *model_programs.PROGRAMS[name])


def check_program(answers, name, program, inputs):
    results = sh.device_get(trees.leaves(program(sh, sh, sh, *map(sh.asarray, inputs))))
    for ours, (dtype, shape, theirs) in zip(results, answers["loops"][name], strict=True):
        assert (ours.dtype, list(ours.shape)) == (dtype, shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5 if dtype == "float32" else 1e-8, atol=1e-10)
