"""What a save to an object store does to the objects in it, whenever it stops. The store is a dict."""

import asyncio
import itertools
import json
import pickle
import time

import numpy as np
import pytest
import zarr
from zarr.storage import MemoryStore, WrapperStore

import sharded as sh
from sharded.sharding.box import whole
from sharded.storage import begin_save
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming import claims
from tests.harness import counted, use
from tests.runtime.allocations import metered

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

OLD = np.arange(1.0, 25).reshape(4, 6)
NEW = -OLD[:3]


@pytest.fixture(autouse=True)
def _devices():
    use(2)


class Failing(WrapperStore):
    """Goes down for good at one of the requests that change it, which may still take effect."""

    def __init__(self, store, changes=0, lands=False):
        super().__init__(store)
        self.changes, self.lands = changes, lands

    async def _change(self, request):
        self.changes -= 1
        if self.changes >= 0 or (self.changes == -1 and self.lands):
            await request()
        if self.changes < 0:
            raise OSError("the server is down")

    async def set(self, key, value):
        await self._change(lambda: self._store.set(key, value))

    async def delete(self, key):
        await self._change(lambda: self._store.delete(key))


def contents(store):
    return {key: value.to_bytes() for key, value in store._store_dict.items()}


def put(store, key, content=b"notes"):
    objects.write(Place.of(store), key, content)


def views(store, name):
    """What a reader finds, directly and through its group's copy of the metadata."""
    for consolidated in (None, False):
        try:
            yield (
                zarr.open_group(store, mode="r", use_consolidated=consolidated)[name]
                if name
                else zarr.open(store, mode="r")
            )[...]
        except (FileNotFoundError, KeyError):
            yield None


def drafted(store, array, **options):
    draft = begin_save(store, array.shape, array.dtype, **options)
    with Uploads() as uploads:
        draft.for_devices.write(whole(array.shape), array, uploads)
    return draft


def complete(draft):
    draft.commit()
    draft.finish(set())
    draft.discard()


@pytest.mark.filterwarnings("ignore:.*is saved, but")
@pytest.mark.parametrize(
    ("before", "options"),
    [
        (None, {}),
        ({}, {}),
        ({"zarr_format": 2}, {}),
        ({}, {"zarr_format": 2, "dims": ["y", "x"]}),
        (None, {"name": "a/u"}),
        ({"name": "u"}, {"name": "u"}),
        ({"name": "u", "zarr_format": 2}, {"name": "u"}),
    ],
    ids=str,
)
def test_a_store_that_goes_down_at_any_change_holds_one_whole_array(before, options):
    first, name = MemoryStore(), options.get("name")
    if before is not None:
        sh.save(first, OLD, chunks=(2, 6), **before)
    for changes in itertools.count():
        store = MemoryStore(dict(first._store_dict))
        failing, has_raised = Failing(store, changes // 2, lands=changes % 2), False
        try:
            sh.save(failing, NEW, chunks=(3, 3), **options)
        except OSError:
            has_raised = True
        for found in views(store, name):
            is_old = found is None if before is None else np.array_equal(found, OLD)
            assert np.array_equal(found, NEW) or (has_raised and is_old), changes
        if failing.changes >= 0:
            break
        sh.save(store, NEW + 100, chunks=-1, **options)
        assert all(np.array_equal(found, NEW + 100) for found in views(store, name))
        assert (
            sum(not key.endswith((".json", ".zattrs", ".zarray", ".zgroup", ".zmetadata")) for key in contents(store))
            == 1
        )
    assert changes > 8


@pytest.mark.parametrize("shapes", [[(), (), (5,), ()], [(5,), (3,), (4, 3), (2, 2, 2), (0, 3), (5,)]], ids=str)
def test_arrays_of_any_shape_replace_one_another(shapes):
    store = MemoryStore()
    for number, shape in enumerate(shapes):
        sh.save(store, np.full(shape, number % 3), chunks=2)
        np.testing.assert_array_equal(zarr.open_array(store)[...], np.full(shape, number % 3), strict=True)
        assert len(contents(store)) == 1 + (number % 3 and np.prod([-(-length // 2) for length in shape]))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("name", [None, "a/u"])
def test_a_failure_leaves_the_objects_as_they_were(error, name):
    def fail(block):
        raise error

    store = MemoryStore()
    for _ in range(2):
        before = contents(store)
        with pytest.raises(error):
            sh.save(store, sh.map_blocks(fail, OLD, dtype=float), name=name)
        assert contents(store) == before
        sh.save(store, OLD, name=name)


@pytest.mark.parametrize(
    ("key", "content", "name", "message"),
    [
        ("notes.txt", b"notes", None, "is not a Zarr array"),
        ("c/0/0", b"notes", None, "is not a Zarr array"),
        ("notes.txt", b"notes", "u", "is not a Zarr array"),
        ("zarr.json", b"[]", None, "not understood"),
        ("zarr.json", b'{"zarr_format": 3, "node_type": "group"}', None, "never replaced"),
        (".zarray", b'{"zarr_format": 2, "shape": [2]}', "u", "cannot hold 'u'"),
    ],
)
def test_only_an_array_is_replaced(key, content, name, message):
    put(store := MemoryStore(), key, content)
    with pytest.raises(FileExistsError, match=message):
        sh.save(store, NEW, name=name)
    assert contents(store) == {key: content}


def test_other_objects_stay_even_if_they_look_like_chunks():
    sh.save(store := MemoryStore(), OLD, name="u")
    theirs = ["u/README", "u/c.0.0", "u/2024/1", "u2/c/0/0", "w"]
    for key in theirs:
        put(store, key)
    for array in (NEW, OLD):
        sh.save(store, array, name="u")
        np.testing.assert_array_equal(zarr.open_group(store)["u"][...], array)
        assert sorted(key for key, content in contents(store).items() if content == b"notes") == sorted(theirs)
    with pytest.raises(FileExistsError, match="w exists"):
        sh.save(store, NEW, name="w")


@pytest.mark.parametrize(
    ("array", "options", "cause"), [(OLD[0], {}, "keys"), (OLD, {"dims": ["y", "x"]}, "attributes")]
)
def test_what_zarr_v2_cannot_replace_in_one_step_is_refused(array, options, cause):
    sh.save(store := MemoryStore(), array, zarr_format=2)
    before = contents(store)
    with pytest.raises(FileExistsError, match=f"cannot be replaced safely.*{cause}"):
        sh.save(store, -array, zarr_format=2, **options)
    assert contents(store) == before


def test_two_saves_of_one_array_never_mix_and_those_of_two_members_do_not_clash():
    first = drafted(store := MemoryStore(), OLD, name="u")
    with pytest.raises(FileExistsError, match="is being saved by process"):
        sh.save(store, NEW, name="u")
    sh.save(store, NEW, name="v")
    complete(first)
    assert {name: array[...].tolist() for name, array in zarr.open_consolidated(store).arrays()} == {
        "u": OLD.tolist(),
        "v": NEW.tolist(),
    }


def test_the_claim_of_another_host_stands_until_it_runs_out(monkeypatch):
    store = MemoryStore()
    with monkeypatch.context() as patch:
        patch.setattr(claims, "_host", lambda: "elsewhere 0")
        theirs = drafted(store, OLD)
    with pytest.raises(FileExistsError, match=r"of elsewhere.*delete MemoryStore/\.sharded-saves/"):
        sh.save(store, NEW)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + claims.LEASE_S)
    sh.save(store, NEW)
    with Uploads() as uploads:  # one of its devices wakes up
        uploads.seen.add((theirs.for_devices.place, ""))
        theirs.for_devices.write(whole(OLD.shape), OLD, uploads)
    with pytest.raises(OSError):
        theirs.commit()
    theirs.discard()
    np.testing.assert_array_equal(zarr.open_array(store)[...], NEW)


def test_a_claim_is_renewed_and_one_of_a_later_release_is_respected(monkeypatch):
    monkeypatch.setattr(claims, "LEASE_S", 2.0)
    draft = drafted(store := MemoryStore(), OLD)
    (key,) = filter(claims.CLAIM_KEY.fullmatch, contents(store))
    first, deadline = contents(store)[key], time.monotonic() + 30
    while contents(store)[key] == first:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    draft.discard()
    put(store, key, json.dumps({"version": 2}).encode())
    with pytest.raises(FileExistsError, match="another release"):
        sh.save(store, NEW)


def test_what_another_program_writes_meanwhile_is_kept():
    sh.save(store := MemoryStore(), OLD)
    draft = drafted(store, NEW)
    zarr.open_array(store).attrs["note"] = 1
    with pytest.raises(FileExistsError, match="changed by another program"):
        draft.commit()
    draft.discard()
    np.testing.assert_array_equal(zarr.open_array(store)[...], OLD)


def test_a_device_that_has_another_store_says_so():
    draft = begin_save(store := MemoryStore(), OLD.shape, OLD.dtype)
    writer = pickle.loads(pickle.dumps(draft.for_devices))
    draft.discard()
    with pytest.raises(FileNotFoundError, match="cannot be seen on host"), Uploads() as uploads:
        writer.write(whole(OLD.shape), OLD, uploads)
    assert not contents(store)


def test_stores_in_the_drivers_memory_are_written_through_it(tmp_path):
    obstore = pytest.importorskip("obstore.store")
    url, values = f"memory://{tmp_path.name}/out.zarr", np.arange(20_000.0)
    for target, opened in [(url, url), (own := obstore.MemoryStore(), zarr.storage.ObjectStore(own))]:
        for step in (1, 2):
            assert counted(lambda: sh.save(target, sh.arange(20_000.0) * step)).bytes_to_driver == values.nbytes  # noqa: B023
            np.testing.assert_array_equal(zarr.open_array(opened, mode="r")[...], values * step)


def test_a_large_array_that_passes_through_the_driver_says_so():
    use(2, gather_limit="64KiB")
    with pytest.warns(RuntimeWarning, match="MemoryStore is not known.*the driver writes all 1 MiB") as caught:
        sh.save(store := MemoryStore(), sh.ones(1 << 17), chunks=1 << 12)
    assert caught[0].filename == __file__ and zarr.open_array(store)[...].all()


def test_a_member_that_is_replaced_by_its_own_url_updates_its_group(tmp_path):
    url = f"memory://{tmp_path.name}/g[1].zarr"
    sh.save(url, OLD, name="a/u")
    sh.save(f"{url}/a/u/", NEW)
    np.testing.assert_array_equal(zarr.open_consolidated(url, mode="r")["a/u"][...], NEW)


def test_a_store_that_is_a_folder_is_saved_as_a_path(tmp_path, monkeypatch):
    obstore = pytest.importorskip("obstore.store")
    monkeypatch.chdir(tmp_path)
    for store in (zarr.storage.LocalStore("a"), obstore.LocalStore("a", mkdir=True)):
        assert counted(lambda: sh.save(store, sh.ones((2, 2)))).bytes_to_driver == 0  # noqa: B023
        assert (tmp_path / "a/c/0/0").is_file()


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ("memory://b/a.npy", {}, ValueError, "use .zarr"),
        ("memory://b/a.nc", {}, ValueError, "not written"),
        ("memory://b/a", {"compressors": 3}, ValueError, "as Zarr"),
        ("http://me:hunter2@127.0.0.1:9/a.zarr", {}, ValueError, "save http://127.0.0.1:9/a.zarr: plain HTTP"),
        ("nothing://b/a", {}, ValueError, "nothing"),
        ("/a.zarr", {"storage_options": {"anon": True}}, TypeError, "go with a URL"),
        (MemoryStore(read_only=True), {}, PermissionError, "read-only"),
        (3, {}, TypeError, "expected a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_targets(target, options, error, message):
    with pytest.raises(error, match=message):
        sh.save(target, OLD, **options)


class Slow(WrapperStore):
    """Holds a copy of each chunk for a while, as a client does that has still to send it."""

    async def set(self, key, value):
        copy = value.to_bytes()
        await asyncio.sleep(0.02 * key.startswith("c/"))
        await self._store.set(key, value)
        del copy


@pytest.mark.parametrize("options", [{}, {"shards": (4, -1)}, {"compressors": zarr.codecs.Crc32cCodec()}], ids=str)
def test_the_window_stays_inside_the_planned_scratch(tmp_path, options):
    use(1, memory_limit="4MiB")
    x, store = sh.random.default_rng(0).random((40, 8192)), Slow(zarr.storage.LocalStore(tmp_path))
    sh.save(MemoryStore(), x[:1], chunks=(2, -1), **options)  # for what it imports
    with metered(room=0) as meter:
        sh.save(store, [x, x + 1], name=["c/u", "c/v"], chunks=(2, -1), **options)
    for stage, most in meter.stages:
        assert stage.loop.upload_bytes and most <= stage.scratch
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "c/v")[...], x + 1)
