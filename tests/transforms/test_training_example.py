import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel_training.py"


def test_three_ways_of_sharding_reach_one_loss(stopped, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    losses = [re.search(r"loss (\S+) -> (\S+);", line).groups() for line in lines]
    assert losses == [losses[0]] * 3
    assert float(losses[0][1]) < float(losses[0][0]) / 4
    assert ["all_gather" in line and "reduce_scatter" in line for line in lines] == [False, False, True]
