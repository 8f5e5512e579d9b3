import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def output_of(script, **environment):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_estimators_and_metrics_agree_with_numpy_and_stay_sharded():
    outcomes = json.loads(output_of(HERE / "beside_sklearn.py", SCIPY_ARRAY_API="1"))
    assert len(outcomes) == 8
    assert not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))


def test_the_example_finds_three_signals_inside_the_limit():
    figures = [
        list(map(float, re.findall(r"\d+\.\d+", line)))
        for line in output_of(HERE.parents[1] / "examples/pca.py").splitlines()
    ]
    shares, (error,), _, (file, peak) = figures
    assert sum(shares[:3]) > 0.99 and shares[3] < 0.001
    assert error == pytest.approx(0.1, rel=0.15)
    assert peak <= 4 < file / 4
