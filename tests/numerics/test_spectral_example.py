import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "spectral_solver.py"


def test_the_flow_decays_as_in_numpy_and_stays_sharded(stopped, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    enstrophy, shards, difference = (line.split(": ")[1] for line in capsys.readouterr().out.splitlines())
    before, after = map(float, enstrophy.split("->"))
    assert 0.9 * before < after < before
    assert shards == str([(32, 128)] * 4)
    assert float(difference) < 1e-12
