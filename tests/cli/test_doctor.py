"""What the doctor finds, from a probe in this process."""

import dataclasses
import fcntl
import os
import shutil

import pytest

import sharded as sh
from sharded.cli import doctor, main
from sharded.runtime.backends.ray import survey
from sharded.runtime.backends.ray.actor import describe_installation


@pytest.fixture
def problems(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "is_in_memory", lambda folder: False)

    def find(tamper=lambda marker: None, **changes):
        with survey._markers(paths := [str(tmp_path)]) as markers:
            markers = {path: tamper(marker) or marker for path, marker in markers.items()}
            found = survey.Probe(0, [], None).look(survey.HostReport("a", "127.0.0.1", 1, 1), paths, markers, paths[0])
        assert not os.listdir(tmp_path)
        return list(doctor._problems(dataclasses.replace(found, **changes), survey.versions()))

    return find


def test_a_sound_node_has_none(problems):
    assert problems() == []


def test_a_separate_copy(problems):
    assert ["separate copy" in each for each in problems(lambda marker: marker + "-elsewhere")] == [True]


def test_local_locks(problems, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    assert ["locks" in each for each in problems()] == [True]


def test_tmpfs_no_executable_memory_other_versions_and_a_read_only_mount(problems, monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "is_in_memory", lambda folder: True)
    monkeypatch.setattr(survey, "can_compile", lambda: False)
    found = problems(packages={"zarr": "1.0"}, unwritable=[str(tmp_path)])
    words = ["zarr 1.0", "executable", "tmpfs", "cannot write at"]
    assert all(word in each for word, each in zip(words, found, strict=True))


def test_other_code_of_the_same_version_is_told_apart(tmp_path, monkeypatch):
    ours = describe_installation()
    copy = shutil.copytree(sh.__path__[0], tmp_path / "sharded", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sh, "__path__", [str(copy)])
    (copy / ".#array.py").symlink_to("nowhere")
    assert describe_installation() == ours
    (copy / "array.py").write_text("changed")
    assert describe_installation() != ours


def test_a_device_that_cannot_start_is_a_problem(monkeypatch, capsys):
    def refuse(*args):
        raise RuntimeError("node a has other code")

    monkeypatch.setattr(survey, "survey", refuse)
    assert main(["doctor"]) == 1 and "problem: node a has other code" in capsys.readouterr().out
