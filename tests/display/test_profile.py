import inspect
import json

import pytest

import sharded as sh
from sharded.runtime.device import context
from tests.harness import ON_RAY, SETTINGS, counted, normal


def events_in(path, category):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == category]


@pytest.mark.parametrize("setting", [SETTINGS["uneven"], ON_RAY], ids=["local", "ray"])
def test_a_trace_has_each_devices_stages_and_fetches(setting, tmp_path):
    x, path = setting.start()(normal(6, 6)), tmp_path / "trace.json"
    y, line = sh.tanh(x + x.T), inspect.currentframe().f_lineno
    with sh.profile(path):
        moved = counted(y.block_until_ready).bytes_moved
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    stages, fetches = events_in(path, "stage"), events_in(path, "peer")

    assert sorted(tracks[event["tid"]] for event in stages) == [f"device {i}" for i in range(sh.device_count())]
    assert {event["name"] for event in stages} == {f"add, tanh, store at test_profile.py:{line}"}
    assert sum(event["args"]["bytes_moved"] for event in stages) == moved > 0
    assert sum(event["args"]["bytes"] for event in fetches) == moved
    for fetch in fetches:
        (stage,) = (event for event in stages if event["tid"] == fetch["tid"])
        assert stage["ts"] <= fetch["ts"] <= stage["ts"] + stage["dur"]
    assert [tracks[event["tid"]] for event in events_in(path, "run")] == ["driver"]


def test_a_trace_is_written_after_an_error_and_nothing_is_noted_later(put, tmp_path, monkeypatch):
    x, path = put(normal(6)), tmp_path / "trace.json"
    with pytest.raises(ZeroDivisionError), sh.profile(path):
        float(x.sum()) / 0
    assert events_in(path, "stage")
    monkeypatch.delattr(context, "Timeline")
    assert float(x.max()) == normal(6).max()


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(FileNotFoundError):
        sh.profile(tmp_path / "missing" / "trace.json").__enter__()
