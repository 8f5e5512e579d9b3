import errno
import fcntl
import mmap
import os
import pickle
import shutil
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

from sharded.sharding.box import as_slices, blocks, whole
from sharded.storage import begin_save, open_array, workspace
from tests.storage.reading import drafted, read, sample, save

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

ARRAY = sample((7, 10))


@pytest.fixture(params=["a.npy", "a.zarr"])
def path(request, tmp_path):
    return tmp_path / request.param


def load(path):
    stored = np.load(path) if path.is_file() else zarr.open_array(path, mode="r")
    return np.asarray(stored[...], stored.dtype)


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("dtype", ["?", "i1", ">f8", "c16", "M8[s]", "m8[D]", "U3", "i2,f4"])
@pytest.mark.parametrize("shape", [(), (0, 4), (7, 5)])
def test_numpy_and_zarr_read_it_back(path, shape, dtype):
    array = np.asarray(sample(shape, dtype))
    save(path, array)
    np.testing.assert_array_equal(load(path), array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "compressors",
    ["auto", None, ZstdCodec(level=7), BloscCodec(), [ZstdCodec(), Crc32cCodec()]],
    ids=lambda codec: type(codec).__name__,
)
def test_the_files_are_those_that_zarr_writes(tmp_path, compressors):
    array = sample((70, 100))
    array[:30] = 0
    save(tmp_path / "ours", array, chunks=(30, 40), compressors=compressors)
    compressors = ZstdCodec(checksum=True) if compressors == "auto" else compressors
    zarr.create_array(tmp_path / "theirs", data=array, chunks=(30, 40), compressors=compressors)
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")


@pytest.mark.parametrize("memory", [None, 1 << 20], ids=["whole", "streamed"])
def test_the_default_level_is_about_as_compact_as_zarrs(tmp_path, memory):
    noise = np.random.default_rng(0).integers(256, size=(3, 200_000))
    rows = {
        "packed": noise[0] / 8,
        "repeated": np.tile(np.sqrt(noise[1] + noise[2] / 999), 4),
        "counts": noise[2] // 50,
    }
    for name, array in rows.items():
        save(tmp_path / name, array := array.astype("f4"), chunks=-1, memory=memory)
        zarr.create_array(tmp_path / "theirs", data=array, chunks=array.shape, overwrite=True)
        assert (tmp_path / name / "c/0").stat().st_size < 1.15 * (tmp_path / "theirs/c/0").stat().st_size, name
        np.testing.assert_array_equal(load(tmp_path / name), array)


def test_strided_broadcast_and_repeated_writes(path):
    array = sample((600, 1400))[::-1, ::2]
    draft = begin_save(path, array.shape, "f4", **({"chunks": (100, 300)} if path.suffix == ".zarr" else {}))
    draft.write(whole(array.shape), array)
    draft.write((range(100, 600), range(300, 700)), np.broadcast_to(np.float32(-0.0), (500, 400)))
    draft.write((range(100), range(300)), np.zeros((100, 300), "f4"))
    draft.commit()
    array[100:, 300:], array[:100, :300] = -0.0, 0
    assert load(path).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("shape", "chunks", "expected"),
    [
        ((1000, 512, 1024), None, (4, 512, 1024)),
        ((2**21 + 2,), None, (2**20 + 1,)),
        ((5, 6, 7), (-1, None, np.int64(2)), (5, 6, 2)),
        ((5, 6), 2, (2, 2)),
        ((5, 0), (9, -1), (5, 1)),
    ],
)
def test_chunks(tmp_path, shape, chunks, expected):
    draft = begin_save(tmp_path / "a", shape, "f4", chunks=chunks)
    draft.discard()
    assert draft.chunks == expected


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        *[("a", {"chunks": bad}, ValueError, "does not suit") for bad in [(2,), (0, 1), (1.5, 1), "auto", -2]],
        ("a", {"level": 3}, TypeError, "unknown option 'level'"),
        ("a", {"compressors": 3}, ValueError, "as Zarr"),
        ("a", {"zarr_format": 4}, ValueError, "neither 2 nor 3"),
        ("a", {"dims": ["x"]}, ValueError, "one string for each axis"),
        *[("a", {"name": bad}, ValueError, "cannot name") for bad in ["", "..", "a//b", "/a", "a/../b", "zarr.json"]],
        ("a.npy", {"chunks": 2}, ValueError, "takes no chunks"),
        ("a.nc", {}, ValueError, "use .npy or .zarr"),
        ("absent/a.npy", {}, FileNotFoundError, "absent/a.npy"),
    ],
)
def test_bad_arguments_leave_nothing(tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        begin_save(tmp_path / name, (4, 4), "f4", **options)
    assert not os.listdir(tmp_path)


def test_part_of_a_chunk_is_refused(tmp_path):
    draft = begin_save(tmp_path / "a", (8,), "f4", chunks=4)
    with pytest.raises(ValueError, match="whole chunks"):
        draft.write((range(3),), np.ones(3, "f4"))
    draft.discard()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_reads_named_arrays_and_a_group_keeps_its_members(tmp_path, zarr_format):
    path, u = tmp_path / "deep/g.zarr", ARRAY - ARRAY[0, 0]
    first = drafted(path, u, name="u", dims=("y", "x"), zarr_format=zarr_format)
    second = drafted(path, ARRAY, name="v", zarr_format=zarr_format)
    first.commit()
    second.commit()
    opened = open_array(path, "u")
    save(path, ARRAY[0], name="v")
    dataset = xr.open_zarr(path, chunks=None)
    assert dataset.u.dims == ("y", "x")
    for actual, expected in ((dataset.u, u), (dataset.v, ARRAY[0]), (read(opened), u)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("atomic", [True, False])
def test_a_save_over_its_own_input(path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(workspace, "exchange", lambda first, second: False)
    save(path, ARRAY)
    path.chmod(0o750)
    old = open_array(path)
    draft = begin_save(path, old.shape, old.dtype)
    draft.write(whole(old.shape), read(old) + 1)
    np.testing.assert_array_equal(read(old), ARRAY)
    draft.commit()
    draft.discard()
    np.testing.assert_array_equal(load(path), ARRAY + 1)
    assert path.stat().st_mode & 0o777 == 0o750 and os.listdir(path.parent) == [path.name]
    with pytest.raises(OSError, match="has changed"):
        read(old)


@pytest.mark.parametrize("kind", ["file", "folder", "group", "foreign metadata"])
def test_only_an_array_store_is_replaced(path, kind):
    late = drafted(path, ARRAY)
    if kind == "file":
        path.write_text("notes")
    elif kind == "group":
        zarr.create_group(path)
    else:
        path.mkdir()
        (path / ("notes" if kind == "folder" else "zarr.json")).write_text("[]")
    before = files_in(path)
    for attempt in (late.commit, lambda: save(path, ARRAY)):
        with pytest.raises(FileExistsError, match=path.name):
            attempt()
    assert files_in(path) == before and os.listdir(path.parent) == [path.name]
    assert kind != "file" or path.read_text() == "notes"


def test_a_link_to_an_empty_folder_is_followed(path, tmp_path):
    (tmp_path / "real").mkdir()
    path.symlink_to(tmp_path / "real")
    save(path, ARRAY)
    assert path.is_symlink()
    np.testing.assert_array_equal(load(tmp_path / "real"), ARRAY)


def test_a_save_that_cannot_fit_is_refused_at_once(path):
    options = {"compressors": None} if path.suffix == ".zarr" else {}
    with pytest.raises(OSError, match=f"{path.name}.*the disk has") as caught:
        begin_save(path, (2 * shutil.disk_usage(path.parent).total,), "u1", **options)
    assert caught.value.errno == errno.ENOSPC and not os.listdir(path.parent)


def test_a_full_disk_leaves_the_old_data(path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(path, ARRAY)
    draft = begin_save(path, ARRAY.shape, "f4")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="left as it was: No space") as caught:
        patch.setattr(os, "pwrite", fail)
        patch.setattr(os, "mkdir", fail)
        draft.write(whole(ARRAY.shape), ARRAY + 1)
    draft.discard()
    with pytest.raises(FileNotFoundError):
        draft.write(whole(ARRAY.shape), ARRAY + 1)
    assert pickle.loads(pickle.dumps(caught.value)).errno == errno.ENOSPC
    assert os.listdir(path.parent) == [path.name]
    np.testing.assert_array_equal(load(path), ARRAY)


def test_a_killed_save_is_cleaned_up_and_a_live_one_is_not(tmp_path):
    path = tmp_path / "a.npy"
    script = "import sys, sharded.storage as s; s.begin_save(sys.argv[1], (9,), 'f4'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as process:
        process.stdout.readline()
        ours = drafted(path, ARRAY + 1)
        save(path, ARRAY)
        assert len(os.listdir(tmp_path)) == 3
        process.kill()
    np.testing.assert_array_equal(load(path), ARRAY)
    save(path, ARRAY)
    ours.commit()
    assert os.listdir(tmp_path) == ["a.npy"]
    np.testing.assert_array_equal(load(path), ARRAY + 1)


def test_a_swap_that_stops_halfway_is_undone(tmp_path, monkeypatch):
    def rename(source, destination, real=os.rename):
        if source.endswith("new"):
            raise KeyboardInterrupt
        real(source, destination)

    save(tmp_path / "a", ARRAY)
    draft = drafted(tmp_path / "a", ARRAY + 1)
    monkeypatch.setattr(workspace, "exchange", lambda first, second: False)
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        draft.commit()
    np.testing.assert_array_equal(load(tmp_path / "a"), ARRAY)


def run(script, *arguments, before=()):
    head = "import os, resource, sys, numpy as np, pytest\nfrom tests.storage.reading import *\n"
    command = [*before, sys.executable, "-c", head + textwrap.dedent(script), *arguments]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"memory": 1 << 18}], ids=str)
def test_a_flipped_bit_in_a_default_save_never_gives_other_values(tmp_path, options):
    array = np.random.default_rng(0).random(10_000)
    save(tmp_path, array, chunks=-1, **options)
    file = tmp_path / ("0" if "zarr_format" in options else "c/0")
    intact = file.read_bytes()
    for position in range(100, len(intact), len(intact) // 20):
        file.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
        with pytest.raises(OSError, match="corrupt"):
            read(open_array(tmp_path))


@pytest.mark.parametrize("name", ["a.csv", "a.TIF", "a.npy.gz", "a.parquet/"])
def test_the_suffix_of_another_format_gets_zarr_and_a_warning(tmp_path, name):
    with pytest.warns(UserWarning, match="will be a Zarr folder"):
        save(f"{tmp_path}/{name}", ARRAY)
    np.testing.assert_array_equal(load(tmp_path / name), ARRAY)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a", "a.zarr", "run-0.5", "a.csv.zarr", "model.v2"])
def test_other_names_get_no_warning(tmp_path, name):
    save(tmp_path / name, ARRAY)
    assert open_array(tmp_path / name).format == "Zarr v3"


def test_only_huge_chunks_are_cut_to_the_array(tmp_path):
    for chunks, stored in [((10**6, 10**6), ARRAY.shape), ((2, 10**9), (2, 10)), ((99, 99), (99, 99))]:
        save(tmp_path, ARRAY, chunks=chunks)
        assert open_array(tmp_path).stored_chunks == stored


@pytest.mark.parametrize("fields", [["a"], ["温度"], [f"field{number}" for number in range(4000)]], ids=len)
def test_npy_headers(tmp_path, fields):
    array = sample(5, [(field, "i2") for field in fields])
    save(tmp_path / "a.npy", array)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r", max_header_size=1 << 20)
    assert mapped.offset % 64 == 0 and mapped.dtype == array.dtype and mapped.tobytes() == array.tobytes()


def test_an_npy_file_may_outgrow_the_address_space(tmp_path):
    script = """
        import psutil
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 27),) * 2)
        begin_save(sys.argv[1], (1 << 28,), "u1").commit()
    """
    run(script, tmp_path / "a.npy")
    assert open_array(tmp_path / "a.npy").shape == (1 << 28,)


def test_every_page_of_an_npy_file_is_written_under_a_lock(tmp_path, monkeypatch):
    def lockf(fd, kind, length, start, real=fcntl.lockf):
        assert kind == fcntl.LOCK_EX and not start % mmap.PAGESIZE and not length % mmap.PAGESIZE
        locked[:] = start, start + length
        real(fd, kind, length, start)

    def pwrite(fd, data, position, real=os.pwrite):
        assert locked[0] <= position and position + len(data) <= locked[1]
        return real(fd, data, position)

    array, locked = sample((300, 200)), []
    monkeypatch.setattr(fcntl, "lockf", lockf)
    monkeypatch.setattr(os, "pwrite", pwrite)
    draft = begin_save(tmp_path / "a.npy", array.shape, array.dtype)
    for box in blocks(whole(array.shape), (110, 70)):
        draft.write(box, array[as_slices(box)])
    draft.commit()
    np.testing.assert_array_equal(load(tmp_path / "a.npy"), array)


def test_a_read_only_target_is_kept(path):
    save(path, ARRAY)
    path.chmod(0o555)
    with pytest.raises(PermissionError, match=f"{path.name}: it is read-only"):
        begin_save(path, ARRAY.shape, "f4")
    path.chmod(0o755)
    assert os.listdir(path.parent) == [path.name]


def test_the_draft_of_another_host_stays_though_its_lock_does_not_show(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        patch.setattr(workspace, "_locks", {})
        theirs = drafted(path, ARRAY + 1)
        os.close(workspace._locks[theirs.workspace.folder].fd)
    save(path, ARRAY)
    theirs.commit()
    np.testing.assert_array_equal(load(path), ARRAY + 1)


def test_many_drafts_stay_live_on_one_descriptor(tmp_path):
    script = """
        import fcntl
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        drafts = [drafted(f"{sys.argv[1]}/{number}.npy", np.array([number])) for number in range(100)]
        for draft in drafts:
            with open(f"{draft.workspace.folder}/lock") as lock, pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.commit()
    """
    run(script, tmp_path)
    assert sorted(load(file).item() for file in tmp_path.iterdir()) == list(range(100))


def test_mount_points(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "mount", "--bind", tmp_path, tmp_path]).returncode:
        pytest.skip("needs the right to mount")
    script = """
        import subprocess
        os.chdir(sys.argv[1])
        np.save("file.npy", np.ones(3))
        for name in ("v2", "v3", "a group", "folder.npy"):
            os.mkdir(name)
        for name in os.listdir():
            subprocess.run(["mount", "--bind", name, name], check=True)
        array = sample((7, 10))
        save("v2", array, chunks=4, zarr_format=2)
        save("v3", array, chunks=4)
        for name, values in (("u", array + 1), ("v", array), ("u", array)):
            save("a group", values, name=name)
        for name in ("v3", "file.npy", "folder.npy"):
            with pytest.raises(OSError, match="is a mount point"):
                begin_save(name, (3,), "f4")
    """
    run(script, tmp_path, before=unshare)
    for name in ("v2", "v3", "a group/u", "a group/v"):
        np.testing.assert_array_equal(load(tmp_path / name), ARRAY)
    assert not list(tmp_path.rglob("*draft*"))
