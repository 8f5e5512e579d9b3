"""The `sharded` command, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import sharded as sh
from sharded.cli import main, stats
from tests.harness import counted, normal, use

DATA = (normal(300, 40, 5) + 1000).astype("f4")
DATA[::7, 3] = np.nan
COMMAND = [sys.executable, "-m", "sharded"]


@pytest.fixture
def run(stopped, tmp_path, monkeypatch, capsys):
    """Runs a command line on local devices, in a folder that has x.npy, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDED_BACKEND", "local")
    np.save("x.npy", DATA)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def expected(axis=None):
    x = DATA.astype("f8")
    functions = np.nanmean, np.nanstd, np.nanmin, np.nanmax
    return [(~np.isnan(x)).sum(axis), np.isnan(x).sum(axis), *(function(x, axis) for function in functions)]


def test_stats_on_ray(run, monkeypatch):
    monkeypatch.delenv("SHARDED_BACKEND")
    done = subprocess.run([*COMMAND, "stats", "x.npy", "--json", "--devices", "2"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == pytest.approx(dict(zip(stats.NAMES, expected())), rel=1e-12)


def test_stats_along_an_axis(run):
    assert run("stats x.npy --axis -3 --out y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), expected(0), rtol=1e-11)


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_stats_reads_each_byte_once(tmp_path, axis):
    use(2, memory_limit="128KiB")
    np.save(tmp_path / "x.npy", DATA)
    table = sh.stack(stats.summarise(sh.load(tmp_path / "x.npy"), axis))
    assert counted(lambda: sh.save(tmp_path / "y.npy", table)).bytes_read == DATA.nbytes


@pytest.mark.parametrize(
    ("values", "answer"),
    [
        ([np.nan], [0, 1, None, None, None, None]),
        ([], [0, 0, None, None, None, None]),
        ([1, np.inf], [2, 0, None, None, 1, None]),
        ([True, False], [2, 0, 0.5, 0.5, 0, 1]),
        (2**60 + 1, [1, 0, 2.0**60, 0, 2**60 + 1, 2**60 + 1]),
    ],
)
def test_json_is_strict_and_integers_are_exact(run, values, answer):
    np.save("x.npy", values)
    status, out, err = run("stats x.npy --json")
    assert (status, err, json.loads(out)) == (0, "", dict(zip(stats.NAMES, answer)))


def test_rechunk_and_info(run):
    assert run("rechunk x.npy x.zarr --chunks -1,8,2")[0] == 0
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[...], DATA)
    assert run("info x.zarr")[1].splitlines()[-1].split("  ")[-1] == "(300, 8, 2)"
    assert run("rechunk x.zarr x.zarr --chunks 100,8,2 --resume")[0] == 0
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[...], DATA)
    np.savez("both.npz", a=DATA, b=[1])
    assert [each["shape"] for each in json.loads(run("info both.npz --json")[1])["arrays"]] == [[300, 40, 5], [1]]
    assert run("stats both.npz --name b")[1].startswith("count 1\n")


def test_demo_spills_and_finds_pi(run):
    status, out, _ = run("demo --memory-limit 4MiB")
    assert status == 0
    assert all(part in out for part in ["MiB spilled to disk", "on device 1", "tree_reduce", "mean 3.14", "Throughput"])


def test_doctor_checks_this_machine(run):
    environment = {name: value for name, value in os.environ.items() if name != "SHARDED_BACKEND"}
    done = subprocess.run([*COMMAND, "doctor", "x.npy", "absent"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("problem:")) == (1, "", 1)
    assert all(part in done.stdout for part in ["spill space", f"sees {os.path.abspath('x.npy')}", "cannot see"])


def test_version(run):
    assert run("--version")[:2] == (0, f"sharded {sh.__version__}\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stats missing.npy", "missing.npy: No such file"),
        ("stats cut.npy", "truncated"),
        ("stats text.npy", "real numbers"),
        ("stats x.npy --name u", "no name"),
        ("stats x.npy --axis 3 --out y.npy", "out of range"),
        ("stats x.npy --axis 0", "needs --out"),
        ("stats x.npy --out y.npy", "needs --axis"),
        ("stats x.npy --axis 0 --out x.npy", "replace the input"),
        ("stats x.npy --axis 0 --out nowhere/y.npy", "nowhere"),
        ("stats x.npy --memory-limit 1KiB", "would do"),
        ("stats x.npy --memory-limit lots", "lots"),
        ("stats x.npy --devices 0", "devices"),
        ("rechunk x.npy y.zarr --chunks 1,2", "does not suit"),
        ("rechunk x.npy y.zarr --chunks big", "1024,32,-1"),
        ("info .", "folder"),
        ("", "required"),
    ],
)
def test_bad_input_gets_one_line_before_devices_start(run, monkeypatch, line, cause):
    monkeypatch.setattr("sharded.runtime.scheduler.Runtime", lambda settings: pytest.fail("devices were started"))
    np.save("text.npy", ["a"])
    np.save("cut.npy", DATA)
    os.truncate("cut.npy", 1000)
    status, out, err = run(line)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert cause in err
    assert sorted(os.listdir()) == ["cut.npy", "text.npy", "x.npy"]


def test_an_unreachable_cluster(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, _, err = run(f"stats x.npy --backend ray --address 127.0.0.1:{deaf.getsockname()[1]}")
    assert (status, err.count("\n")) == (1, 1)
    assert "cannot reach" in err


def test_ctrl_c(run):
    with subprocess.Popen(
        [*COMMAND, "demo", "--memory-limit", "256MiB"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("sharded: interrupted\n", 130)


def test_a_closed_pipe(run):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "info", "x.npy"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr.count("\n")) == (141, 1)


def test_commands_take_globs(run):
    for number in (1, 2, 10):
        np.save(f"p{number}.npy", [[number, 0]])
    assert json.loads(run("stats p*.npy --json")[1])["count"] == 6
    assert run("rechunk p*.npy p.zarr --chunks 2,2")[0] == 0
    assert zarr.open_array("p.zarr")[:, 0].tolist() == [1, 2, 10]
    assert run("info p*.npy")[1].splitlines()[::3] == ["p1.npy: .npy", "p2.npy: .npy", "p10.npy: .npy"]
    assert json.loads(run("info p*.npy --json")[1])["arrays"][2]["path"] == os.path.realpath("p10.npy")
    assert "replace the input" in run("stats p*.npy --axis 0 --out p2.npy")[2]


def odd_hdf5(path, mode="w"):
    with h5py.File(path, mode) as file:
        file.require_dataset("good", (3,), "f8")[...] = 1
        h5py.h5d.create(file.id, b"odd", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((3,)))


def odd_netcdf(path):
    xr.Dataset({"good": ("x", np.ones(3))}).to_netcdf(path)
    odd_hdf5(path, "a")


def odd_npz(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("odd.npy", "no header")
        with archive.open("good.npy", "w") as member:
            np.save(member, np.ones(3))


def odd_zarr(path):
    for name in ("good", "odd"):
        zarr.create_array(path, name=name, data=np.ones(3))
    metadata = Path(path, "odd", "zarr.json")
    metadata.write_text(metadata.read_text().replace("float64", "posit64"))


@pytest.mark.parametrize("write", [odd_hdf5, odd_netcdf, odd_npz, odd_zarr])
def test_an_odd_variable_does_not_hide_the_rest(run, write):
    write("data")
    status, out, _ = run("info data")
    assert status == 0 and "(3,)" in out and "'odd' in" in out
    arrays = {each["name"]: each for each in json.loads(run("info data --json")[1])["arrays"]}
    assert arrays["good"]["shape"] == [3] and "cannot be read" in arrays["odd"]["error"]
    assert run("stats data --name good")[1].startswith("count 3\n")
    assert "cannot be read" in run("stats data --name odd")[2]
