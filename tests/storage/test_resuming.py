"""Saves that go on where they stopped: after an error, a kill or the loss of a device."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib

import numcodecs
import numpy as np
import obstore
import pytest
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore, ObjectStore

import sharded as sh
from cluster.kill_saves import Rounds, contents
from sharded.array import node_of
from sharded.files import _manifest
from sharded.runtime import scheduler, session
from sharded.runtime.backend import DeviceLostError
from sharded.storage import begin_save, workspace
from sharded.storage.resuming import claims, in_store
from sharded.storage.resuming.journal import Journaled
from sharded.storage.resuming.manifest import KEPT_S, Manifest
from sharded.storage.zarr import stamps
from tests.harness import counted, normal, use
from tests.runtime.mortal_backend import MortalBackend

DATA = normal(94, 2048)
DATA[8:16] = 0
ROW = DATA[0].nbytes
BLOCK = 4 * ROW
CHUNKS = {"chunks": (4, -1)}
KINDS = {
    "a.zarr": CHUNKS,
    "a.npy": {},
    "v2.zarr": {"zarr_format": 2, **CHUNKS},
    "shards.zarr": {"chunks": (2, 512), "shards": (4, -1)},
    "through.zarr": {"compressors": [Crc32cCodec()], **CHUNKS},
    "group.zarr": {"name": "deep/x", **CHUNKS},
}


def start(devices=1):
    use(devices=devices, block_bytes=BLOCK)


@pytest.fixture
def source(tmp_path_factory):
    start()
    np.save(path := tmp_path_factory.mktemp("source") / "in.npy", DATA)
    return path


@contextlib.contextmanager
def at_block(number, action):
    """Does something in place of writing that block, once the earlier ones are stored."""
    write, counter = Journaled.write, itertools.count()

    def acting(self, box, data, uploads):
        if self.number == 0 and next(counter) == number:
            while uploads._pending:
                uploads._wait()
            action(uploads)
        write(self, box, data, uploads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journaled, "write", acting)
        yield


def fail(uploads):
    raise ZeroDivisionError


def stop(path, x, blocks=10, **options):
    with at_block(blocks, fail), pytest.raises(ZeroDivisionError):
        sh.save(path, x, resume=True, **options)


def rows_read(path, x, resume=True, **options):
    return counted(lambda: sh.save(path, x, resume=resume, **options)).bytes_read // ROW


def draft_in(folder):
    (draft,) = folder.glob(".*draft*")
    return draft / "work"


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


def identity(x):
    return _manifest([node_of(x)], True)


def test_identity_follows_values_and_code(source, tmp_path, monkeypatch):
    def defined(text, **variables):
        exec(text, variables)
        return sh.map_blocks(variables["f"], sh.load(source), dtype=float)

    def held(value):
        return (sh.asarray(value) + 0).block_until_ready()

    large = normal(100, 100)
    swapped = large[[1, 0, *range(2, 100)]]
    by_class = "class C:\n def __call__(self, x): return x + {}\nf = C()"
    makers = [
        lambda: sh.load(source) + 1,
        lambda: sh.load(source) + 2,
        lambda: sh.load(source) + DATA,
        lambda: sh.load(source)[::-1] + 1,
        lambda: sh.random.default_rng(0).random(DATA.shape),
        lambda: sh.random.default_rng(1).random(DATA.shape),
        lambda: held(large),
        lambda: held(swapped),
        lambda: held(large.astype("S3").view("u1")),
        lambda: sh.asarray(large.astype("S3")),
        lambda: defined("def f(x): return x + 1"),
        lambda: defined("def f(x): return x - 1"),
        lambda: defined("def f(x): return x + k", k=1),
        lambda: defined("def f(x): return x + k", k=np.ones(1)),
        lambda: defined("def g(): return 1\ndef f(x): return x + g()"),
        lambda: defined("def g(): return 2\ndef f(x): return x + g()"),
        lambda: defined(by_class.format(1)),
        lambda: defined(by_class.format(2)),
        lambda: sh.fori_loop(0, 3, lambda i, x: x + 1, sh.load(source)),
        lambda: sh.fori_loop(0, 3, lambda i, x: x * 1, sh.load(source)),
    ]
    first = [identity(make()) for make in makers]
    assert len(set(first)) == len(first)
    start(3)
    assert [identity(make()) for make in makers] == first
    assert identity(defined("\n\ndef f(x):\n  # a comment\n  return x + 1")) == first[10]

    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("K = 1", "\n\nK = 1", "K = 2.125"):
        (tmp_path / "users_own.py").write_text(f"{text}\ndef f(x): return x * K")
        found.append(identity(sh.map_blocks(__import__("users_own").f, sh.load(source))))
        del sys.modules["users_own"]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "file, text",
    [
        ("own.py", "import own\ndef g(module): return module.K\ndef f(x): return x * g(own)"),
        ("own.py", "from own import by_name as f"),
        ("site-packages/own.py", "from own import f"),
        ("site-packages/own.py", "def f(x):\n import own\n return x * own.K"),
        ("this.py", "def f(x):\n import this\n return x * this.K"),
        ("own.py", "import own\nclass C: __call__ = [own.np.sin, own.np.cos][own.K]\nf = C()"),
        ("own.py", "import own\nclass M(type): K = own.K\nclass C(metaclass=M): pass\ndef f(x): return x * C.K"),
    ],
)
def test_identity_follows_what_a_function_reaches_indirectly(tmp_path, monkeypatch, file, text):
    start()
    found = []
    for number, factor in enumerate([0, 0, 1]):
        (path := tmp_path / str(number) / file).parent.mkdir(parents=True)
        path.write_text(
            f"import numpy as np\nK = {factor}\ndef f(x): return x * K\ndef by_name(x): return x * globals()['K']"
        )
        monkeypatch.syspath_prepend(path.parent)
        exec(text, variables := {"__name__": "__main__"})
        found.append(identity(sh.map_blocks(variables["f"], sh.ones(2), dtype=float)))
        sys.modules.pop(path.stem, None)
    assert found[0] == found[1] != found[2]


def test_a_generator_that_a_release_pickled_still_draws(source):
    del vars(old := sh.random.default_rng(0))["_is_unseeded"]
    assert old.random() == sh.random.default_rng(0).random()


@pytest.mark.parametrize("most_files", [3, 10_000])
def test_identity_follows_the_chunks_of_a_source(source, tmp_path, monkeypatch, most_files):
    monkeypatch.setattr(stamps, "MAX_SCANNED_FILES", most_files)
    sh.save(path := tmp_path / "in.zarr", DATA, chunks=(32, -1))
    before = identity(sh.load(path))
    assert identity(sh.load(path)) == before
    zarr.open(path)[40] = 1
    assert identity(sh.load(path)) != before


def test_identity_follows_a_variable_of_xarray(source, tmp_path):
    def opened(name, rows):
        with xr.open_dataset(tmp_path / "a.nc") as dataset:
            return identity(dataset[name][rows].chunk(chunked_array_type="sharded").data)

    xr.Dataset({"u": ("x", DATA[0]), "v": ("x", DATA[1])}).to_netcdf(tmp_path / "a.nc")
    found = [opened(name, rows) for name in "uvu" for rows in (slice(0, 9), slice(1, 10))]
    assert len(set(found)) == 4


def test_what_has_no_identity_is_refused(source, tmp_path):
    path = tmp_path / "a"
    for generator in sh.random.default_rng(), sh.random.default_rng().spawn(1)[0]:
        with pytest.raises(ValueError, match="generator without a seed"):
            sh.save(path, generator.random(DATA.shape) + 1, resume=True)
    with pytest.raises(ValueError, match="the function uses_a_generator depends on a generator"):
        sh.save(path, sh.map_blocks(uses_a_generator, sh.load(source)), resume=True)
    sh.save(store := MemoryStore(), DATA)
    with pytest.raises(ValueError, match="MemoryStore, whose store does not tell whether it has changed"):
        sh.save(path, sh.load(store), resume=True)
    with pytest.raises(TypeError, match="True or False"):
        sh.save(path, DATA, resume="no")
    icechunk = pytest.importorskip("icechunk")
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    with pytest.raises(ValueError, match="Icechunk session"):
        sh.save(store, DATA, resume=True)
    assert not os.listdir(tmp_path)


NUMBERS = (number for number in itertools.count())


def uses_a_generator(x):
    return x + next(NUMBERS)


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


# A lost device


@pytest.fixture
def losing(source, stopped, monkeypatch):
    """A `with` block in which the only device is lost as it begins some block."""
    monkeypatch.setattr(scheduler, "_start_backend", lambda own: MortalBackend(scheduler._WorkerFactory(own), 1))
    sh.init(1, split_above=0, block_bytes=BLOCK)

    def lose(uploads):
        session.current().dispatcher.backend.lose(0)
        raise DeviceLostError(0, "it was unplugged")

    return lambda number: at_block(number, lose)


@pytest.fixture
def writes(monkeypatch):
    """The rows of each block that is computed to be written."""
    rows, write = [], Journaled.write
    monkeypatch.setattr(Journaled, "write", lambda self, box, *own: rows.extend(box[0]) or write(self, box, *own))
    return rows


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["a.zarr", "a.npy", "through.zarr"])
def test_a_lost_device_costs_only_its_unfinished_chunks(source, tmp_path, losing, writes, name, resume):
    with losing(10):
        sh.save(tmp_path / name, sh.map_blocks(np.negative, sh.load(source)), resume=resume, **KINDS[name])
    assert sh.stats().recoveries == 1
    assert writes == list(range(94))
    assert np.array_equal(sh.load(tmp_path / name), -DATA)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_save_outlasts_any_losses_while_it_gets_on(source, tmp_path, losing, monkeypatch, is_stuck):
    calls, write = [], Journaled.write

    def write_or_be_lost(self, box, *others):
        calls.append(box)
        if box[0].start > 40 if is_stuck else len(calls) % 4 == 0:
            session.current().dispatcher.backend.lose(0)
            raise DeviceLostError(0, "it was unplugged")
        return write(self, box, *others)

    monkeypatch.setattr(Journaled, "write", write_or_be_lost)
    with pytest.raises(DeviceLostError, match="Gave up") if is_stuck else contextlib.nullcontext():
        sh.save(tmp_path / "a", sh.load(source) + 1, **CHUNKS)
        assert sh.stats().recoveries > 3 and np.array_equal(sh.load(tmp_path / "a"), DATA + 1)


def test_a_bucket_needs_no_journal_for_that(source, s3, losing):
    with losing(5):
        sh.save(s3.url("a"), sh.load(source)[:32] + 1, storage_options=s3.options, **CHUNKS)
    puts = [request.path for request in s3.requests if request.method == "PUT" and "saves" not in request.path]
    assert len(puts) == len(set(puts)) == 9
    assert not any("journal" in request.path for request in s3.requests)


def noise(x):
    return np.random.default_rng().random(x.shape)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_random_function_is_not_mixed_with_a_mean_of_other_calls(source, tmp_path, losing, writes, is_held):
    x = sh.map_blocks(noise, sh.load(source)).block_until_ready() if is_held else sh.map_blocks(noise, sh.load(source))
    centred = x - x.mean(axis=0)
    with losing(10):
        sh.save(tmp_path / "a", centred, **CHUNKS)
    assert len(writes) > 94
    assert np.allclose(sh.load(tmp_path / "a").mean(axis=0), 0)
