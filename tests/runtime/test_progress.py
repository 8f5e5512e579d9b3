"""What a user is told of a run: the bar while it goes on, and their own line in errors and plans."""

import re
import sys
import threading
import time
import types

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.runtime.driver import progress
from tests.harness import use


def held_up(tmp_path, monkeypatch, name="in.npy", **options):
    """Runs until the bar has shown the first device done, and the second in its last block. Gives the bar's states."""
    np.save(tmp_path / name, np.arange(8192.0))
    gate, draw, seen = tmp_path / "gate", progress.Bar._draw, []

    def work(block):
        deadline = time.monotonic() + 30
        while block[-1] == 8191 and not gate.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return block

    def spy(bar):
        draw(bar)
        seen.append(bar._line)
        if bar._finished and 8 * bar._line.n == 7 * bar._line.total:
            seen.append([each.value for each in getattr(getattr(bar._line, "container", None), "children", ())])
            gate.touch()

    monkeypatch.setenv("SHARDED_PROGRESS", "1")
    monkeypatch.setattr(progress.Bar, "_draw", spy)
    use(2, block_bytes=8192, **options)
    sh.map_blocks(work, sh.load(tmp_path / name), dtype=float).block_until_ready()
    assert gate.exists()
    return seen


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_the_bar_counts_all_devices(tmp_path, monkeypatch, capfd, backend):
    held_up(tmp_path, monkeypatch, backend=backend)
    lines = [line for line in capfd.readouterr().err.split("\r") if "stage" in line]
    assert re.match(r" 88%.*stage 1/1, read 64 KiB, memory [\d.]+ KiB, spill 0 B: read in.npy, work", lines[-1])
    assert not any("100%" in line for line in lines)


def test_a_widget_keeps_text_as_text_and_goes_away(tmp_path, monkeypatch):
    from tqdm import auto, notebook

    monkeypatch.setattr(auto, "tqdm", notebook.tqdm)
    *_, line, (left, _, right) = held_up(tmp_path, monkeypatch, name="<b>.npy")
    assert "88%" in left and "&lt;b&gt;.npy" in right and "spill" in right
    assert line.container.children[1].bar_style != "danger"


def test_errors_and_plans_name_the_line_above_xarray():
    def fail(block):
        raise ValueError("no such pixel")

    use(2)
    x = xr.DataArray(sh.ones((4, 4)), dims=("y", "x"))
    result, line = xr.apply_ufunc(fail, x, dask="parallelized", output_dtypes=[float]), sys._getframe().f_lineno
    with pytest.raises(ValueError, match=rf"test_progress.py:{line}\)"):
        result.compute()
    plan, line = sh.explain(x.mean("y").data), sys._getframe().f_lineno
    assert plan.stages[-1].line == f"test_progress.py:{line}"


def test_any_installed_library_is_passed_over_unless_there_is_nothing_else():
    use(2)
    library = types.ModuleType("library")
    code = "import sharded as sh\ndef make(made):\n    made.append(sh.ones(2))"
    exec(compile(code, "/env/site-packages/library.py", "exec"), vars(library))
    library.make(made := [])
    assert made[0].created_at.startswith(__file__)
    (thread := threading.Thread(target=library.make, args=(made,))).start()
    thread.join()
    assert made[1].created_at == "/env/site-packages/library.py:3"
