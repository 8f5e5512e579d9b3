"""Saves and `to_zarr` through an S3 server that fails."""

import math
import os
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
import xarray as xr
import zarr

import sharded as sh
from sharded.runtime import session
from sharded.storage.remote import retries
from tests.harness import counted, normal, use
from tests.s3 import KEY, REGION, SECRET

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

DATA = normal(12, 50)
CHUNK = r"/c[./]\d"


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", (0.01,) * 4)
    use(2)


def bare(s3, prefix=None):
    """A client that leaves retries to us."""
    return s3.obstore(prefix, retry_config={"max_retries": 0})


@pytest.fixture(params=["url", "obstore"])
def save(request, s3):
    def save(path, x, **options):
        if request.param == "url":
            sh.save(s3.url(path), x, storage_options=s3.options, **options)
        else:
            sh.save(bare(s3, path), x, **options)

    return save


def stored(s3, path):
    return zarr.open_array(zarr.storage.ObjectStore(s3.obstore(path)), mode="r", zarr_format=3)[...]


def test_the_devices_write_the_chunks_and_then_comes_the_metadata(local, s3, save):
    s3.put("a.zarr2/notes", b"notes")
    x = sh.asarray(DATA)
    assert counted(lambda: save("a.zarr", x + 1, chunks=(3, -1))).bytes_to_driver == 0
    puts = [each.path for each in s3.requests if each.method == "PUT" and ".sharded-saves" not in each.path]
    assert puts[-1] == "a.zarr/zarr.json" and sorted(puts) == s3.keys("a.zarr/") and len(puts) == 5
    np.testing.assert_array_equal(stored(s3, "a.zarr"), DATA + 1)
    with pytest.raises(FileExistsError):
        save("a.zarr2", x)


@pytest.mark.parametrize("name", [None, "g/u"])
def test_a_save_over_its_own_input(local, s3, name):
    target, where = (s3.url("a"), {"storage_options": s3.options}) if name is None else (bare(s3, "a"), {})
    sh.save(target, DATA, name=name, chunks=(6, -1), **where)
    first = sh.load(target, name, **where)
    for step in (1, 2):
        result = sh.load(target, name, **where) + 1
        sh.save(target, result, name=name, chunks=(6, -1), **where)
        np.testing.assert_allclose(result, DATA + step)
        with pytest.raises(OSError, match="has changed"):  # the second time, its metadata is as it was
            np.asarray(first * 2)
    np.testing.assert_allclose(stored(s3, f"a/{name}" if name else "a"), DATA + 2)


def test_reads_and_writes_of_one_loop_both_get_a_window(s3):
    use(1, memory_limit="4MiB")
    zarr.create_array(zarr.storage.ObjectStore(s3.obstore("a")), shape=(64, 8192), chunks=(1, 8192), dtype="f8")
    sh.save(bare(s3, "b"), sh.load(bare(s3, "a"))[:16], chunks=(1, -1))
    ((stage,),) = (each.stages for each in session.current().dispatcher.backend._workers[0]._schedules.values())
    assert min(stage.loop.window_bytes, stage.loop.upload_bytes) > 4 * 8192 * 8


def test_an_object_with_the_name_of_the_array_is_kept(local, s3):
    s3.put("a.zarr", b"notes")
    with pytest.raises(FileExistsError, match="is not a Zarr array"):
        sh.save(s3.url("a.zarr"), DATA, storage_options=s3.options)
    assert s3.objects() == {"a.zarr": b"notes"}


def test_busy_servers_and_cut_connections_are_tried_again(local, s3):
    sh.save(bare(s3, "a"), -DATA, chunks=(6, -1))
    faults = [s3.fail(how, "PUT", path) for how in (503, "drop", "cut") for path in (CHUNK, "zarr.json", "saves")]
    faults += [s3.fail(503, "GET", "list-type"), s3.fail("cut", "GET", "zarr.json"), s3.fail(503, "GET", "zarr.json")]
    sh.save(bare(s3, "a"), DATA, chunks=(6, -1))
    assert all(fault.hits for fault in faults) and len(s3.keys()) == 3
    np.testing.assert_array_equal(stored(s3, "a"), DATA)


def test_a_url_is_tried_again_too(local, s3):
    faults = [s3.fail(how, "PUT", CHUNK) for how in (503, "cut")]
    sh.save(s3.url("a"), DATA, chunks=(6, -1), storage_options=s3.options)
    assert all(fault.hits for fault in faults)
    np.testing.assert_array_equal(stored(s3, "a"), DATA)


def test_a_server_that_stays_down_costs_nothing_and_the_next_save_cleans_up(local, s3):
    def go_down():
        s3.fail(503, times=math.inf)
        return 503

    sh.save(bare(s3, "a"), DATA, chunks=(3, -1))
    s3.fail(go_down, "PUT", CHUNK, after=2)
    with pytest.raises(OSError, match="503"):
        sh.save(bare(s3, "a"), -DATA, chunks=(3, -1))
    s3.faults.clear()
    np.testing.assert_array_equal(stored(s3, "a"), DATA)
    sh.save(bare(s3, "a"), DATA + 1)
    assert len(s3.keys()) == 2


def test_a_refusal_is_not_repeated_and_shows_no_credentials(local, s3, save):
    fault = s3.fail(403, "PUT", CHUNK, times=math.inf)
    with pytest.raises(PermissionError) as caught:
        save("a", DATA)
    text = "".join(traceback.format_exception(caught.value))
    assert fault.hits == 1 and s3.name in text and KEY not in text and SECRET not in text and not s3.keys()


def test_ctrl_c_leaves_the_objects_as_they_were(local, s3):
    sh.save(bare(s3, "a"), DATA, chunks=(3, -1))
    before, interrupted = s3.objects(), threading.Event()

    def interrupt(number, frame):
        interrupted.set()
        raise KeyboardInterrupt

    def press():
        os.kill(os.getpid(), signal.SIGUSR1)
        interrupted.wait(30)  # so this request is still in flight

    s3.fail(press, "PUT", CHUNK, after=1)
    handler = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            sh.save(bare(s3, "a"), -DATA, chunks=(3, -1))
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert {key: content for key, content in s3.objects().items() if ".sharded-saves" not in key} == before


def test_a_killed_driver_costs_nothing_and_the_next_save_cleans_up(local, s3):
    sh.save(bare(s3, "a"), DATA, chunks=(3, -1))
    script = f"""if True:
        import sharded as sh
        sh.init(1, backend="local")
        sh.save({s3.url("a")!r}, sh.ones((12, 50)), chunks=(3, -1), storage_options={s3.options!r})"""
    s3.fail(lambda: driver.kill() or "drop", "PUT", CHUNK, after=2)
    driver = subprocess.Popen([sys.executable, "-c", script])
    assert driver.wait() == -signal.SIGKILL
    np.testing.assert_array_equal(stored(s3, "a"), DATA)
    sh.save(bare(s3, "a"), DATA + 1)
    np.testing.assert_array_equal(stored(s3, "a"), DATA + 1)
    assert len(s3.keys()) == 2


def test_a_member_that_is_replaced_through_its_own_store_updates_its_group(local, s3):
    sh.save(bare(s3, "g"), DATA, name="u")
    sh.save(bare(s3, "g/u"), -DATA)
    group = zarr.open_consolidated(zarr.storage.ObjectStore(s3.obstore("g")), mode="r")
    np.testing.assert_array_equal(group["u"][...], -DATA)


@pytest.mark.parametrize(("limit", "least", "most"), [("1MiB", 1, 3), ("64MiB", 5, 12)])
def test_the_window_is_as_wide_as_the_limit_allows(s3, limit, least, most):
    use(1, memory_limit=limit)
    flying, counts, full = set(), [], threading.Event()

    def hold():
        flying.add(own := object())
        counts.append(len(flying))
        if len(flying) == 5:
            full.set()
        full.wait(10 if least > 1 else 0.02)
        flying.remove(own)

    s3.fail(hold, "PUT", CHUNK, times=math.inf)
    sh.save(bare(s3, "a"), sh.random.default_rng(0).random((12, 4096)), chunks=(1, -1))
    assert least <= max(counts) <= most
    assert max(counts) * DATA.itemsize * 4096 * 2 < sh.stats().peak_bytes_per_device <= session.current().limits.memory


def dataset(values, start=0):
    return xr.Dataset({"t": (("y", "x"), values), "n": (("y", "x"), values > 0)}, {"y": start + np.arange(len(values))})


@pytest.mark.parametrize("client", ["url", "obstore"])
def test_to_zarr_writes_appends_and_fills_regions_from_the_devices(local, s3, client):
    store = zarr.storage.ObjectStore(bare(s3, "g"))
    where = {"store": s3.url("g"), "storage_options": s3.options} if client == "url" else {"store": store}
    x, options = sh.asarray(DATA), {"consolidated": False, "zarr_format": 3, "safe_chunks": False, **where}

    def write():
        dataset(x[:7])[["t"]].to_zarr(encoding={"t": {"chunks": (4, 50)}}, **options)
        dataset(x[7:], 7)[["t"]].to_zarr(append_dim="y", **options)
        dataset(-x[1:6])[["t"]].drop_vars("y").to_zarr(region={"y": slice(1, 6)}, **options)

    fault = s3.fail(503, "PUT", "t/c/1", times=2)
    assert counted(write).bytes_to_driver == 0 and fault.hits == 2
    np.testing.assert_array_equal(stored(s3, "g/t"), np.r_[DATA[:1], -DATA[1:6], DATA[6:]])


def repository(s3):
    icechunk = pytest.importorskip("icechunk")
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": REGION, "endpoint_url": s3.endpoint}
    storage = icechunk.s3_storage(bucket=s3.name, prefix="repo", allow_http=True, force_path_style=True, **keys)
    return icechunk.Repository.create(storage)


def committed(repo, session):
    session.commit("test")
    return zarr.open_group(repo.readonly_session("main").store, mode="r")


@pytest.fixture(scope="module", params=["local", "ray"])
def backend(request):
    return request.param


@pytest.fixture
def both(backend):
    use(2, backend)


def test_a_save_to_icechunk_reaches_the_session_whole_or_not_at_all(both, s3):
    repo, x = repository(s3), sh.asarray(DATA)
    session = repo.writable_session("main")
    options = {"name": ["a/u", "a/v"], "chunks": (6, -1), "group_attributes": {"a": {"k": 1}}}
    assert counted(lambda: sh.save(session.store, [x, -x], **options)).bytes_to_driver == 0
    np.testing.assert_array_equal(committed(repo, session)["a/v"][...], -DATA)
    session = repo.writable_session("main")
    with pytest.raises(ZeroDivisionError):
        sh.save(session.store, sh.map_blocks(lambda block: 1 // 0, x, dtype=float), name="a/u")
    assert not session.has_uncommitted_changes
    for name in ("a/v", "a/v", "w", "w"):  # arrays that are committed, changed and new
        sh.save(session.store, x[0], name=name, chunks=25)
    sh.save(session.store, sh.load(session.store, "a/u") * 1.0, name="a/u", chunks=(4, -1))
    root = committed(repo, session)
    assert root["a"].attrs["k"] == 1
    np.testing.assert_array_equal(root["a/u"][...], DATA)
    np.testing.assert_array_equal([root["a/v"][...], root["w"][...]], [DATA[0]] * 2)


def test_xarray_writes_to_icechunk_from_the_devices(both, s3):
    repo, x = repository(s3), sh.asarray(DATA)
    session = repo.writable_session("main")

    def write():
        from icechunk.xarray import to_icechunk

        dataset(x[:7]).to_zarr(session.store, consolidated=False, encoding={"t": {"chunks": (2, 50)}})
        to_icechunk(dataset(x[7:], 7), session, append_dim="y")

    assert counted(write).bytes_to_driver == 0
    root = committed(repo, session)
    np.testing.assert_array_equal(root["t"][...], DATA)
    np.testing.assert_array_equal(root["n"][...], DATA > 0)


def test_icechunk_in_memory_is_written_through_the_driver(both):
    icechunk = pytest.importorskip("icechunk")
    repo = icechunk.Repository.create(icechunk.in_memory_storage())
    session = repo.writable_session("main")
    dataset(sh.asarray(DATA)).to_zarr(session.store, consolidated=False)
    sh.save(session.store, sh.asarray(-DATA), name="u")
    root = committed(repo, session)
    np.testing.assert_array_equal(root["t"][...], DATA)
    np.testing.assert_array_equal(root["u"][...], -DATA)


def test_a_device_that_is_lost_during_a_save_changes_nothing(s3, save):
    use(2, "ray")
    save("a", -DATA, chunks=(3, -1))
    victim, x = sh.devices()[1].pid, sh.asarray(DATA)
    fault = s3.fail(lambda: os.kill(victim, signal.SIGKILL), "PUT", r"/c\.3")
    assert counted(lambda: save("a", x + 1, chunks=(3, -1))).recoveries == fault.hits == 1
    np.testing.assert_array_equal(stored(s3, "a"), DATA + 1)
    assert len(s3.keys()) == 5
