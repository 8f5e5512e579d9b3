"""Saves that go on where they stopped, after an error or a kill."""

import json
import os
import signal
import threading
import time
import zlib

import numcodecs
import numpy as np
import obstore
import pytest
import zarr
from zarr.storage import MemoryStore, ObjectStore

import sharded as sh
from cluster.kill_saves import Rounds, contents
from sharded.storage import begin_save, workspace
from sharded.storage.resuming import claims, in_store
from sharded.storage.resuming.manifest import KEPT_S, Manifest
from tests.storage.resuming.saves import (
    CHUNKS,
    DATA,
    KINDS,
    ROW,
    at_block,
    draft_in,
    identity,
    rows_read,
    start,
    stop,
)


def test_a_killed_save_resumes_to_the_same_bytes(stopped, tmp_path):
    rounds = Rounds(tmp_path, seconds=0.001)
    for kind in ("shards", "npy"):
        rounds.run(kind)


@pytest.mark.parametrize("name", KINDS)
def test_finished_blocks_are_not_read_again(source, tmp_path, name):
    options, x = KINDS[name], sh.load(source) * 2
    sh.save(tmp_path.joinpath("plain").mkdir() or tmp_path / "plain" / name, x, **options)
    (folder := tmp_path / "resumed").mkdir()
    sh.save(folder / name, sh.ones(3), **{key: own for key, own in options.items() if key == "name"})
    stop(folder / name, sh.load(source) * 2, **options)
    assert sh.load(folder / name, options.get("name")).tolist() == [1, 1, 1]
    stop(folder / name, sh.load(source) * 2, 5, **options)
    assert rows_read(folder / name, sh.load(source) * 2, **options) == 94 - 60
    assert contents(folder) == contents(tmp_path / "plain")


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
def test_other_devices_go_on(source, tmp_path, name):
    stop(tmp_path / name, sh.load(source) * 2, **KINDS[name])
    start(3)
    assert rows_read(tmp_path / name, sh.load(source) * 2, **KINDS[name]) == 94 - 40
    assert np.array_equal(sh.load(tmp_path / name), DATA * 2)


def test_floats_that_depend_on_the_devices_are_not_mixed(source, tmp_path, caplog):
    def centred():
        return (x := sh.load(source)) - x.mean(axis=0)

    stop(path := tmp_path / "a.zarr", centred(), 10, **CHUNKS)
    stop(path, centred(), 12, **CHUNKS)
    assert not caplog.text
    start(3)
    sh.save(path, centred(), resume=True, **CHUNKS)
    assert "other devices" in caplog.text
    assert np.array_equal(sh.load(path), centred())


def test_ctrl_c_keeps_the_draft(source, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt(uploads):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            uploads._check()
            time.sleep(0.001)

    x = sh.load(source) + 1
    with at_block(10, interrupt), pytest.raises(KeyboardInterrupt):
        sh.save(tmp_path / "a", x, resume=True, **CHUNKS)
    assert rows_read(tmp_path / "a", x, **CHUNKS) == 94 - 40


def test_several_paths_names_and_trees(source, tmp_path):
    x = sh.load(source)
    for path, what, options in [
        ([tmp_path / "a.npy", tmp_path / "b.npy"], [x + 1, x + 2], {}),
        (tmp_path / "g", [x + 1, x + 2], {"name": ["a", "b"], **CHUNKS}),
        (tmp_path / "t", {"a": x + 1, "b": x + 2, "none": sh.ones((0, 2))}, CHUNKS),
    ]:
        stop(path, what, **options)
        if "name" in options:  # the drafts lie beside a group that is now there
            sh.save(path, sh.ones(2), name="other")
        assert rows_read(path, what, **options) == 94 - 40
    for b in sh.load(tmp_path / "b.npy"), sh.load(tmp_path / "g", "b"), sh.load_tree(tmp_path / "t")["b"]:
        assert np.array_equal(b, DATA + 2)
    assert not list(tmp_path.rglob(".*"))


def test_named_steps_are_not_kept_at_the_cost_of_skipping(source, tmp_path):
    first = sh.map_blocks(np.sin, sh.load(source))
    stop(tmp_path / "a", first + 1, **CHUNKS)
    assert rows_read(tmp_path / "a", first + 1, **CHUNKS) == 94 - 40


@pytest.mark.parametrize("name", ["a.zarr", "shards.zarr", "through.zarr"])
def test_what_is_torn_is_written_again(source, tmp_path, name):
    stop(path := tmp_path / name, sh.load(source), **KINDS[name])
    chunks = (work := draft_in(tmp_path)) / "new/c"
    os.truncate(chunks / "0/0", 7)
    (chunks / "1/0").write_bytes(bytes((chunks / "1/0").stat().st_size))
    (chunks / "4/0").unlink()
    for row in (2, 23):  # one was all zeros, and one was never recorded
        (chunks / f"{row}").mkdir(exist_ok=True)
        (chunks / f"{row}/0").write_bytes(b"torn")
    (work / "new/zarr.json").write_bytes(b"")
    (journal,) = work.glob("journal-*")
    journal.write_bytes(journal.read_bytes()[:-5])
    assert rows_read(path, sh.load(source), **KINDS[name]) == 94 - 40 + 5 * 4
    assert np.array_equal(zarr.open(path)[...], DATA)


def test_a_torn_stretch_of_an_npy_file_is_written_again(source, tmp_path):
    stop(path := tmp_path / "a.npy", sh.load(source))
    with open(draft_in(tmp_path) / "new", "r+b") as file:
        file.write(bytes(200))
        file.truncate(128 + 38 * ROW)
    assert rows_read(path, sh.load(source)) == 94 - 40 + 2 * 4
    assert np.array_equal(np.load(path), DATA)


def test_a_draft_of_something_else_is_deleted(source, tmp_path, caplog):
    path = tmp_path / "a"
    for factor, options, touch, why in [
        (3, CHUNKS, False, "another computation"),
        (2, {"chunks": (4, 1024)}, False, "other chunks"),
        (2, {"compressors": None, **CHUNKS}, False, "other chunks or codecs"),
        (2, CHUNKS, True, "earlier versions"),
    ]:
        stop(path, sh.load(source) * 2, **CHUNKS)
        if touch:
            np.save(source, DATA + 1)
        caplog.clear()
        assert rows_read(path, sh.load(source) * factor, **options) == 94
        assert why in caplog.text
        assert np.array_equal(sh.load(path), np.load(source) * factor)
        assert os.listdir(tmp_path) == ["a"]


MANIFEST = Manifest("some releases", "a computation", "some sources", "")


def test_two_live_saves_never_share_a_draft(tmp_path, monkeypatch):
    first = begin_save(tmp_path / "a.npy", (4,), "u1", manifest=MANIFEST)
    monkeypatch.setattr(workspace, "_locks", {})  # as in another process
    with pytest.raises(FileExistsError, match="another save with resume=True"):
        begin_save(tmp_path / "a.npy", (4,), "u1", manifest=MANIFEST)
    monkeypatch.setattr(workspace.fcntl, "flock", lambda *_: None)  # as on a host that does not see the lock
    second = begin_save(tmp_path / "a.npy", (4,), "u1", manifest=MANIFEST)
    for late in lambda: first.write((range(4),), np.ones(4, "u1")), first.commit:
        with pytest.raises(FileNotFoundError):
            late()
    second.commit()
    assert os.listdir(tmp_path) == ["a.npy"]
    monkeypatch.undo()
    first.discard()


def test_other_saves_spare_a_draft_for_a_week(source, tmp_path):
    stop(path := tmp_path / "a", sh.load(source), **CHUNKS)
    sh.save(path, sh.ones(2))
    assert rows_read(path, sh.load(source), **CHUNKS) == 94 - 40
    stop(path, sh.load(source), **CHUNKS)
    for file in tmp_path.rglob("*"):
        os.utime(file, (time.time() - KEPT_S - 1,) * 2)
    sh.save(tmp_path / "b", sh.ones(2))
    stop(tmp_path / "c", sh.load(source), 0)  # which leaves nothing to resume
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_draft_of_version_1_is_resumed_and_a_newer_one_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr("sharded.files._manifest", lambda nodes, resume: MANIFEST)
    (work := tmp_path / ".a.npy.draft-0123456789abcdef@01234567+3daa79aae04b9ef9/work").mkdir(parents=True)
    with open(work / "new", "wb") as file:
        np.save(file, stored := np.full(DATA.shape, 7.0))
    line = b"0 %d 0 8 0 2048" % numcodecs.CRC32C.checksum(stored[:8].view("u1").ravel())
    (work / "journal-0011223344556677").write_bytes(b"%s %08x\n" % (line, zlib.crc32(line)))
    manifest = {
        "version": 2,
        "releases": "some releases",
        "computation": "a computation",
        "sources": "some sources",
        "devices": "",
        "chunks": "ae5638917ee01fb1f3a8c990a6ebe4ba26b65581753164f67447aa5828b0b31e",
    }
    (work / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade sharded, or delete"):
        sh.save(tmp_path / "a.npy", sh.load(source), resume=True)
    (work / "manifest.json").write_text(json.dumps(manifest | {"version": 1}))
    sh.save(tmp_path / "a.npy", sh.load(source), resume=True)
    assert np.array_equal(np.load(tmp_path / "a.npy"), np.r_[stored[:8], DATA[8:]])


# In stores


def stored(store):
    return {key: own.to_bytes() for key, own in store._store_dict.items()}


@pytest.mark.parametrize("name", [name for name in KINDS if name != "a.npy"] + ["tree"])
def test_a_save_to_a_store_resumes(source, monkeypatch, name):
    monkeypatch.setattr(in_store, "LINES_PER_OBJECT", 4)
    options, store, plain = KINDS.get(name, CHUNKS), MemoryStore(), MemoryStore()
    what, old = ({"x": x} if name == "tree" else x for x in (sh.load(source), sh.ones((4, 2048))))
    for each in store, plain:
        sh.save(each, old, **options)
    before = stored(store)
    stop(store, what, **options)
    assert before.items() <= stored(store).items()
    journals = [own for key, own in stored(store).items() if "journal" in key]
    finished = sum(own.count(b"\n") for own in journals)
    torn = [key for key in stored(store).keys() - before.keys() if "journal" not in key and "saves" not in key]
    store._store_dict[min(torn)] = zarr.core.buffer.cpu.Buffer.from_bytes(b"torn")
    assert finished == 10
    assert rows_read(store, what, **options) == 94 - 40 + 4
    sh.save(plain, what, **options)
    if name == "tree":
        assert np.array_equal(sh.load_tree(store)["x"], DATA)
        assert len(stored(store)) == len(stored(plain))
    else:
        assert stored(store) == stored(plain)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_drafts_in_a_store_are_spared_replaced_and_swept(source, monkeypatch, wrap):
    store, x = MemoryStore(), sh.load(source)
    stop(store, wrap(x), **CHUNKS)
    sh.save(store, wrap(sh.ones((2, 2))))
    assert rows_read(store, wrap(x), **CHUNKS) == 94 - 40
    count = len(stored(store))
    stop(store, wrap(x), **CHUNKS)
    assert rows_read(store, wrap(x * 1), **CHUNKS) == 94
    assert len(stored(store)) == count
    stop(store, wrap(x), **CHUNKS)
    monkeypatch.setattr(claims, "KEPT_S", -1)
    sh.save(store, wrap(x), **CHUNKS)
    assert len(stored(store)) == count


def test_a_save_that_is_refused_leaves_a_live_journal_alone(source):
    def intrude(uploads):
        with pytest.raises(FileExistsError, match="is being saved"):
            begin_save(store, (4,), "u1", manifest=MANIFEST)
        raise ZeroDivisionError

    store = MemoryStore()
    with at_block(10, intrude), pytest.raises(ZeroDivisionError):
        sh.save(store, sh.load(source), resume=True, **CHUNKS)
    assert rows_read(store, sh.load(source), **CHUNKS) == 94 - 40


@pytest.mark.parametrize("name", ["a.zarr", "through.zarr"])
def test_a_save_over_its_own_source_in_a_store_resumes(source, name):
    sh.save(store := ObjectStore(obstore.store.MemoryStore()), DATA, **KINDS[name])
    stop(store, sh.load(store) + 1, **CHUNKS)
    assert rows_read(store, sh.load(store) + 1, **CHUNKS) == 94 - 40
    assert np.array_equal(sh.load(store), DATA + 1)


def test_from_a_bucket_to_a_bucket(source, s3, monkeypatch):
    options = {"storage_options": s3.options}
    sh.save(s3.url("in"), DATA[16:28], **CHUNKS, **options)
    monkeypatch.setattr("sharded.storage.remote.clients.LISTED_KEYS", 2)
    sh.save(url := s3.url("out"), sh.ones(2), **options)
    s3.fail(403, "DELETE", "out/c/0")  # after the switch
    with pytest.warns(UserWarning, match="left for the next save"):
        sh.save(url, sh.load(s3.url("in"), **options) + 1, resume=True, **CHUNKS, **options)
    assert rows_read(url, sh.load(s3.url("in"), **options) + 1, **CHUNKS, **options) == 0
    assert s3.keys("out") == [*(f"out/c.{row}.0" for row in range(3)), "out/zarr.json"]
    before = identity(sh.load(s3.obstore("in")))
    s3.put("in/c/1/0", s3.objects("in/c/0")["in/c/0/0"])
    assert identity(sh.load(s3.obstore("in"))) != before
