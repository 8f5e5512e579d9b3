"""Whole programs on remote data: requests in flight, their number, faults, changes and credentials."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
import zarr
from obstore.store import HTTPStore, LocalStore, MemoryStore

import sharded as sh
from sharded import cli
from sharded.array import node_of
from sharded.graph.node import topological
from sharded.graph.primitives import File
from sharded.runtime.memory import buffer_pool
from sharded.storage import open_array
from sharded.storage.remote import retries
from sharded.storage.remote.array import runs_of
from sharded.storage.remote.credentials import secrets_in, without_credentials
from sharded.storage.remote.place import Place
from sharded.storage.stored import StoredArray
from tests.harness import tune
from tests.s3 import KEY, SECRET
from tests.storage.reading import sample
from tests.storage.web import serving

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

SHARDED = {"chunked_array_type": "sharded"}
VALUES = sample((24, 16, 32))
CHANGED = "has changed since it was opened"


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", (0.001,) * len(retries.PAUSES_S))
    with sh.init(devices=2, backend="local", memory_limit="64MiB", block_bytes="8KiB", split_above="1KiB"):
        yield


@pytest.fixture
def web(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(1, 16, 32))
    zarr.create_array(tmp_path / "shards.zarr", data=VALUES, chunks=(1, 4, 8), shards=(12, 16, 32))
    np.save(tmp_path / "a.npy", VALUES)
    with serving(tmp_path) as web:
        yield web


def assert_equal(x, expected):
    np.testing.assert_array_equal(sh.device_get(x), expected)


PROGRAMS = {
    "a reduction": lambda x: x.max(axis=0),
    "one point's series": lambda x: x[:, 3, 5],
    "scattered points": lambda x: x[np.arange(24), np.arange(24) % 16, 7],
    "some days": lambda x: (x + 1)[np.arange(24) * 7 % 24][:20],
    "a difference": lambda x: x[1:] - x[:-1],
    "a scan": lambda x: x.cumsum(axis=0),
    "a sort": lambda x: np.sort(x.reshape(-1)),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("source", ["a.zarr", "days/*.npy"])
def test_many_requests_are_in_flight_though_a_block_has_two_chunks(tmp_path, web, source, program):
    (tmp_path / "days").mkdir()
    for day in range(24):
        np.save(tmp_path / f"days/{day}.npy", VALUES[day : day + 1])
    x = sh.load(f"{web.url}/{source}")
    web.forget()
    web.delay = 0.05
    assert_equal(PROGRAMS[program](x), PROGRAMS[program](VALUES))
    assert web.most_in_flight > 6
    assert web.count("/c/") + web.count("days") <= (48 if program == "a scan" else 26)  # a scan takes two passes


def test_a_chunk_that_many_blocks_use_is_fetched_once(tmp_path, web):
    zarr.create_array(tmp_path / "large.zarr", data=VALUES, chunks=(12, 16, 32))
    assert_equal(sh.load(f"{web.url}/large.zarr") + 1, VALUES + 1)
    assert web.count("/c/") == 2


def test_one_points_series_keeps_no_chunks(tmp_path, web):
    x = sh.load(tmp_path / "a.zarr")
    assert sh.explain(x[:, 3, 5] + 1).peak_bytes_per_device < VALUES.nbytes // 4


def test_the_chunks_of_a_shard_are_fetched_together(web):
    sh.shutdown()
    with sh.init(devices=2, backend="local", split_above="1KiB"):
        x = sh.load(f"{web.url}/shards.zarr")
        assert_equal(x.max(axis=0), VALUES.max(axis=0))
        assert web.count("/c/") == 2  # 384 chunks
        web.forget()
        assert_equal(x[:, 3, 5], VALUES[:, 3, 5])
        assert web.count("/c/") == 4  # each shard's index, and one range


def test_ranges_are_joined_over_the_shortest_gaps():
    spans = list(enumerate([range(50, 60), range(10), range(12, 20), range(25, 30)]))
    groups = {most: [[n for n, _ in run] for run in runs_of(spans, most)] for most in (0, 35, 40, 60)}
    assert groups == {0: [[1], [2], [3], [0]], 35: [[1, 2], [3], [0]], 40: [[1, 2, 3], [0]], 60: [[1, 2, 3, 0]]}


def test_the_window_stays_inside_the_plan(tmp_path, web, monkeypatch):
    monkeypatch.setattr(buffer_pool, "POOLED_FROM", 1 << 60)  # so that every buffer is traced
    zarr.create_array(tmp_path / "big.zarr", data=np.ones((128, 256, 256), "f4"), chunks=(1, 256, 256))
    sh.shutdown()
    with sh.init(devices=1, backend="local", memory_limit="12MiB"):
        x = sh.load(f"{web.url}/big.zarr")
        total = x.sum(dtype="f8")
        plan = sh.explain(total).peak_bytes_per_device
        assert sh.explain(sh.load(tmp_path / "big.zarr").sum(dtype="f8")).peak_bytes_per_device + 3 * 2**20 < plan
        float(x[:8].sum(dtype="f8"))  # the imports
        tracemalloc.start()
        try:
            assert float(total) == x.size
            assert tracemalloc.get_traced_memory()[1] < plan <= 12 * 2**20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.zarr", "shards.zarr", "a.npy"])
def test_threads_can_read_local_files_ahead(tmp_path, web, monkeypatch, name):
    tune(monkeypatch, file_threads=3)
    pieces, fetch_piece = [], StoredArray.fetch_piece
    monkeypatch.setattr(StoredArray, "fetch_piece", lambda *given: pieces.append(1) or fetch_piece(*given))
    sh.shutdown()
    with sh.init(devices=2, backend="local", block_bytes="8KiB", split_above="1KiB"):
        for program in (*PROGRAMS.values(), lambda x: x[::3, 1::5].T):
            assert_equal(program(sh.load([tmp_path / name] * 2)[12:36]), program(np.roll(VALUES, 12, axis=0)))
    assert pieces


@pytest.mark.parametrize("fault", [503, 429, "cut"])
@pytest.mark.parametrize("options", [None, {"ssl": False}], ids=["obstore", "fsspec"])
def test_passing_faults_are_retried(web, fault, options):
    seen = set()
    web.fault = lambda request: None if request in seen or seen.add(request) else fault
    for name in ("a.zarr", "shards.zarr", "a.npy"):
        assert_equal(sh.load(f"{web.url}/{name}", storage_options=options), VALUES)


@pytest.mark.parametrize(("status", "error", "attempts"), [(503, OSError, 9), (403, PermissionError, 1)])
def test_a_lasting_fault_is_an_error_and_no_absent_chunk(web, status, error, attempts):
    web.fault = lambda request: status if request.path.endswith("/c/5/0/0") else None
    with pytest.raises(error, match=rf"a\.zarr.*{status}"):
        float(sh.load(f"{web.url}/a.zarr").sum())
    assert web.count("/c/5/0/0") == attempts


def test_an_address_that_refuses_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"^http://127.0.0.1:\d+/a.zarr: "):
            sh.load(f"http://127.0.0.1:{unused.getsockname()[1]}/a.zarr")


def later(file):
    os.utime(file, (time.time() + 5,) * 2)


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("file", ["a.npy", "a.zarr/zarr.json", "a.zarr/c/3/0/0", "shards.zarr/c/1/0/0"])
def test_a_changed_web_object(tmp_path, web, file, validator):
    web.validators = (validator,)
    x = sh.load(f"{web.url}/{file.partition('/')[0]}")
    if validator == "ETag":  # a tag alone tells only what differs from an earlier reply
        float(x.max())
    later(tmp_path / file)
    with pytest.raises(OSError, match=CHANGED):
        float(x.sum())


def test_a_removed_web_array_is_not_read_as_fill_values(tmp_path, web):
    x = sh.load(f"{web.url}/a.zarr")
    (tmp_path / "a.zarr").rename(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=CHANGED):
        float(x.sum())


def load_from(s3, client, name):
    if client == "s3fs":
        return sh.load(s3.url(name), storage_options=s3.options)
    return sh.load(s3.obstore(name, retry_config={"max_retries": 0}))


@pytest.mark.parametrize("client", ["s3fs", "obstore"])
def test_s3_with_faults_and_then_changes(tmp_path, web, s3, client):
    s3.upload(tmp_path / "shards.zarr", "a")
    faults = [s3.fail(how, "GET", "/c/", after=after) for after, how in enumerate([503, "cut", "drop"])]
    x = load_from(s3, client, "a")
    assert_equal(x, VALUES)
    assert all(fault.hits for fault in faults)
    for change in (
        lambda: s3.put("a/c/1/0/0", (tmp_path / "shards.zarr/c/0/0/0").read_bytes()),
        lambda: s3.client.delete_object(Bucket=s3.name, Key="a/c/1/0/0"),
        lambda: s3.put("a/c/1/0/0", (tmp_path / "shards.zarr/c/0/0/0").read_bytes()),
    ):
        x = load_from(s3, client, "a")
        change()
        with pytest.raises(OSError, match=CHANGED):
            float(x.sum())


def test_ray_devices_read_s3_through_faults(tmp_path, web, s3):
    s3.upload(tmp_path / "shards.zarr", "a")
    faults = [s3.fail(how, "GET", "/c/", after=after) for after, how in enumerate([503, "cut", "drop"])]
    sh.shutdown()
    with sh.init(devices=2, backend="ray", split_above="1KiB"):
        x, y = (load_from(s3, client, "a") for client in ("s3fs", "obstore"))
        assert_equal(x + y, 2 * VALUES)
        assert all(fault.hits for fault in faults)
        s3.put("a/c/1/0/0", b"other")
        with pytest.raises(OSError, match=CHANGED):
            float(y.sum())


def test_s3_globs_and_files(tmp_path, s3):
    for day in (2, 10):
        xr.DataArray(VALUES + day, name="t").to_netcdf(tmp_path / "day.nc", encoding={"t": {"zlib": True}})
        s3.upload(tmp_path / "day.nc", f"days/{day}/t.nc")
    x = sh.load(s3.url("days/*/t.nc"), storage_options=s3.options)
    assert_equal(x, np.concatenate([VALUES + 2, VALUES + 10]))
    x = sh.load(s3.url("days/2/t.nc"), storage_options=s3.options)
    s3.upload(tmp_path / "day.nc", "days/2/t.nc")
    with pytest.raises(OSError, match=CHANGED):
        float(x.sum())


@pytest.mark.parametrize("through_xarray", [False, True])
def test_an_s3_url_has_only_our_retries(tmp_path, web, s3, through_xarray):
    xr.DataArray(VALUES, name="t").to_zarr(tmp_path / "d")
    s3.upload(tmp_path / "d", "d")
    url, options = s3.url("d"), {"storage_options": s3.options}
    x = xr.open_zarr(url, **options, **SHARDED).t.data if through_xarray else sh.load(url, **options)
    fault = s3.fail(503, "GET", "/c/", times=1000)
    with pytest.raises(OSError, match="reduce your request rate"):
        float(x[0, 0, 0])
    assert fault.hits == 1 + len(retries.PAUSES_S)


def test_the_urls_of_all_threads_share_a_session(s3):
    places, together = [Place.of(s3.url(name), s3.options) for name in "abc"], threading.Barrier(3)

    def file_system(place):
        together.wait(30)
        return place.store().fs

    with ThreadPoolExecutor(3) as threads:
        assert len(set(map(id, threads.map(file_system, places)))) == 1


def test_old_metadata_does_not_turn_a_replaced_array_into_fill_values():
    sh.save(store := zarr.storage.MemoryStore(), VALUES, name="u")
    loaded, dataset = sh.load(store, "u"), xr.open_zarr(store, chunks=None)
    consolidated = store._store_dict["zarr.json"]
    sh.save(store, -VALUES, name="u")
    store._store_dict["zarr.json"] = consolidated
    for x in (loaded, dataset.chunk(**SHARDED).u.data, sh.load(store, "u")):
        with pytest.raises(OSError, match=f"{CHANGED}.*consolidated metadata is stale"):
            float(x.sum())


def test_xarray_appends_to_the_store_that_it_reads(tmp_path):
    url = f"memory://{tmp_path.name}/d"
    xr.DataArray(VALUES, name="t").to_zarr(url, encoding={"t": {"chunks": (1, 16, 32)}})
    (xr.open_zarr(url, **SHARDED).isel(dim_0=[-1]) + 1).to_zarr(url, append_dim="dim_0")
    assert_equal(sh.load(url), np.concatenate([VALUES, VALUES[-1:] + 1]))


def test_a_store_whose_clock_is_ahead(tmp_path, web):
    for file in sorted((tmp_path / "a.zarr").rglob("*")):  # the metadata last, as a save writes it
        later(file)
    assert_equal(sh.load(f"{web.url}/a.zarr"), VALUES)


def test_xarray_reads_through_a_subclass_of_a_local_store(tmp_path):
    class Redirecting(zarr.storage.LocalStore):
        async def get(self, key, *args, **options):
            return await super().get(key.replace("t/c/", "u/c/"), *args, **options)

    xr.Dataset({"t": (("z", "y", "x"), VALUES), "u": (("z", "y", "x"), -VALUES)}).to_zarr(tmp_path)
    assert_equal(xr.open_zarr(Redirecting(tmp_path), **SHARDED).t.data, -VALUES)


def test_references_to_ranges_of_a_file(tmp_path):
    zarr.create_array(tmp_path / "a", data=VALUES, chunks=VALUES.shape, compressors=None, zarr_format=2)
    references = {".zarray": (tmp_path / "a/.zarray").read_text(), "0.0.0": [f"{tmp_path}/a/0.0.0", 0, VALUES.nbytes]}
    assert_equal(sh.load("reference://", storage_options={"fo": references, "remote_protocol": "file"}), VALUES)


def test_stores(tmp_path, web):
    memory, in_obstore = zarr.storage.MemoryStore(), MemoryStore()
    for store in (memory, zarr.storage.ObjectStore(in_obstore), f"memory://{tmp_path.name}"):
        zarr.create_array(store, name="deep/u", data=VALUES, chunks=(6, 16, 32))
    on_web = HTTPStore(f"{web.url}/a.zarr", client_options={"allow_http": True})
    local = zarr.storage.LocalStore(tmp_path / "a.zarr"), LocalStore(tmp_path / "a.zarr")
    for store in (memory, in_obstore, f"memory://{tmp_path.name}", on_web, *local):
        assert_equal(sh.load(store), VALUES)
    assert open_array(local[0]) == open_array(tmp_path / "a.zarr")
    with pytest.raises(TypeError, match="a store has its own"):
        sh.load(memory, storage_options={"anon": True})


def test_icechunk_keeps_its_snapshot(tmp_path):
    icechunk = pytest.importorskip("icechunk")
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))

    def commit(values):
        session = repository.writable_session("main")
        xr.Dataset({"t": (("t_", "y", "x"), values)}).to_zarr(session.store, mode="w", consolidated=False)
        session.commit("values")
        return repository.readonly_session("main").store

    store = commit(VALUES)
    x, dataset = sh.load(store, "t"), xr.open_zarr(store, consolidated=False, **SHARDED)
    commit(VALUES + 1)
    assert_equal(x, VALUES)
    assert_equal(dataset.t.data, VALUES)


ENCODINGS = {
    "plain": {},
    "marked": {"_FillValue": 1e20},
    "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -99},
    "small": {"dtype": "i1", "_FillValue": -1},
    "unsigned": {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1},
}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("is_remote", [False, True])
def test_xarray_decodes_as_it_does_itself(tmp_path, web, is_remote, zarr_format):
    dims, values = ("t", "y", "x"), np.where(VALUES > 90, np.nan, VALUES)
    others = {"flags": VALUES > 50, "times": VALUES.astype("i8").astype("M8[s]"), "big": VALUES.astype(">i4")}
    dataset = xr.Dataset({name: (dims, each) for name, each in (dict.fromkeys(ENCODINGS, values) | others).items()})
    dataset.to_zarr(tmp_path / "d", encoding=ENCODINGS, zarr_format=zarr_format)
    top = web.url if is_remote else tmp_path
    expected, part = xr.open_zarr(tmp_path / "d", chunks=None), {"t": [5, 1, 7], "y": 3, "x": slice(20, 2, -3)}
    whole = xr.open_zarr(f"{top}/d", **SHARDED)
    sliced = xr.open_zarr(f"{top}/d", chunks=None).isel(part).chunk(**SHARDED)
    for name in dataset:
        assert whole[name].dtype == expected[name].dtype
        assert_equal(whole[name].data, expected[name].values)
        assert_equal(sliced[name].data, expected[name].isel(part).values)


def test_xarray_has_the_window_and_the_checks(tmp_path, web):
    xr.DataArray(VALUES, name="t").to_zarr(tmp_path / "d", encoding={"t": {"chunks": (1, 16, 32)}})
    x = xr.open_zarr(f"{web.url}/d", **SHARDED).t
    web.delay = 0.05
    assert float(x.max()) == VALUES.max() and web.most_in_flight > 6
    later(tmp_path / "d/t/c/4/0/0")
    with pytest.raises(OSError, match=CHANGED):
        float(x.min())


def test_xarray_with_netcdf_at_a_url(tmp_path, web):
    encoding = {"t": ENCODINGS["packed"] | {"zlib": True, "chunksizes": (1, 16, 32)}}
    xr.DataArray(VALUES, name="t").to_netcdf(tmp_path / "t.nc", encoding=encoding)
    x = xr.open_dataset(f"{web.url}/t.nc", engine="h5netcdf", chunks={}, **SHARDED).t
    web.delay = 0.05
    assert_equal((x + 0).data, xr.load_dataarray(tmp_path / "t.nc").values)
    assert web.most_in_flight > 4
    later(tmp_path / "t.nc")
    with pytest.raises(OSError, match=CHANGED):
        float(x.min())


def test_a_device_needs_no_large_library_for_a_variable_of_xarray(tmp_path, web):
    xr.DataArray(VALUES, name="t").to_zarr(tmp_path / "d", encoding={"t": ENCODINGS["packed"]})
    sources = [xr.open_zarr(f"{top}/d", **SHARDED).t.data for top in (web.url, tmp_path)]
    program = """
import pickle, sys
from tests.storage.reading import read
print([read(stored).shape for stored in pickle.load(sys.stdin.buffer)], {"xarray", "zarr", "fsspec"} & set(sys.modules))
"""
    pickled = pickle.dumps(
        [
            node.op.stored
            for node in topological([*map(node_of, sources)], lambda node: False)
            if isinstance(node.op, File)
        ]
    )
    done = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True, check=True)
    assert done.stdout.decode().strip() == f"{[VALUES.shape] * 2} set()"


def shown_by(open_it, spoil, caplog):
    """All that a user sees of an array, and of the errors when it is read and when it is opened."""
    caplog.set_level(logging.INFO)
    x = open_it()
    float(x.max())
    texts = [repr(x), str(sh.explain(x.sum())), repr(node_of(x).op)]
    spoil()
    for fail in (lambda: float(x.sum()), open_it):
        with pytest.raises(PermissionError) as caught:
            fail()
        texts += traceback.format_exception(caught.value)
    return "".join(texts) + caplog.text


@pytest.mark.parametrize("extra", [{}, {"ssl": False}], ids=["obstore", "fsspec"])
@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
@pytest.mark.parametrize("has_user", [False, True])
def test_web_credentials_are_sent_and_never_shown(web, caplog, name, extra, has_user):
    query, sent = "sv=1&sig=c2lnbmVk", "Basic YW5uOmh1bnRlckAy" if has_user else "Bearer t0ken-of-mine"
    url = f"{web.url}/{name}?{query}".replace("//", "//ann:hunter%402@" if has_user else "//")
    options = extra if has_user else extra | {"headers": {"Authorization": sent}}

    def refuse():
        web.fault = lambda request: 403

    text = shown_by(lambda: sh.load(url, storage_options=options), refuse, caplog)
    assert {(request.query, request.authorization) for request in web.requests} == {(query, sent)}
    assert name in text and not any(secret in text for secret in ("hunter", "c2lnbmVk", "t0ken", "YW5uOm"))


def test_the_command_shows_no_credentials(web, capsys):
    for options in ([], ["--json"]):
        assert cli.main(["info", f"{web.url}/*.zarr?sig=c2lnbmVk".replace("//", "//ann:hunter2@"), *options]) == 0
        shown = capsys.readouterr().out
        assert "shards.zarr" in shown and "hunter2" not in shown and "c2lnbmVk" not in shown


@pytest.mark.parametrize("client", ["s3fs", "obstore"])
def test_s3_keys_are_never_shown(tmp_path, web, s3, caplog, client):
    s3.upload(tmp_path / "shards.zarr", "a")
    text = shown_by(lambda: load_from(s3, client, "a"), lambda: s3.fail(403, times=1000), caplog)
    assert s3.name in text and KEY not in text and SECRET not in text


def test_text_without_credentials():
    url = "zip::https://ann:p@ss@host/a?X-Amz-Signature=abcd%2Fef&b=1"
    assert without_credentials(f"GET '{url}' failed") == "GET 'zip::https://host/a' failed"
    secrets = list(secrets_in([url, {"client_kwargs": {"region_name": "north", "aws_session_token": "words"}}]))
    assert without_credentials("abcd/ef, words, p@ss, north", secrets) == "***, ***, ***, north"
    assert without_credentials("s3://bucket/day?.nc") == "s3://bucket/day?.nc"
    assert without_credentials("https://host/a.npy?t0ken") == "https://host/a.npy"
