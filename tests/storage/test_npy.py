import io
import os
import zipfile
import zlib

import numpy as np
import pytest
from numpy.lib import format as npy_format

from sharded.storage import from_memmap, list_arrays, npz, open_array
from tests.storage.reading import assert_reads_as, read, sample

DTYPES = ["?", "i1", ">i2", "<f4", ">f8", ">c16", ">M8[s]", "m8[D]", "S3", ">U2"]
RECORD = [("a", ">i4"), ("b", "<f8", (2,)), ("c", [("d", ">u2")])]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [*DTYPES, RECORD], ids=str)
def test_every_dtype_and_order(tmp_path, dtype, order):
    array = np.asarray(sample((5, 7, 6), dtype), order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "stored.npz", array)
    np.savez_compressed(tmp_path / "deflated.npz", array)
    for file in tmp_path.iterdir():
        stored = open_array(file)
        assert stored.order == ((0, 1, 2) if order == "C" else (2, 1, 0))
        assert_reads_as(stored, array, boxes=8)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1), (300_000,), (40_000, 3), (90, 5000), (9, 70, 900)])
def test_every_length_of_run(tmp_path, shape, order):
    array = np.asarray(sample(shape), order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)
    assert_reads_as(open_array(tmp_path / "a.npy"), array, boxes=40)
    assert_reads_as(open_array(tmp_path / "a.npz"), array, boxes=4)


@pytest.mark.parametrize(("version", "field"), [((1, 0), "a"), ((2, 0), "é"), ((3, 0), "温度")])
def test_header_versions(tmp_path, version, field):
    array = sample(9, [(field, "i4")])
    with open(tmp_path / "a.npy", "wb") as file:
        npy_format.write_array(file, array, version)
    assert_reads_as(open_array(tmp_path / "a.npy"), array)


def test_content_decides_and_paths_become_absolute(tmp_path, monkeypatch):
    with open(tmp_path / "a.zarr", "wb") as file:
        np.save(file, sample(4))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    stored = open_array("a.zarr")
    assert (stored.format, stored.path, stored.chunks) == (".npy", str(tmp_path.resolve() / "a.zarr"), None)
    assert stored == open_array("~/a.zarr")


def test_members_go_by_name(tmp_path):
    np.savez(tmp_path / "a.npz", u=sample(3), v=sample(4), pickled=np.array([{}]))
    assert [array.name for array in list_arrays(tmp_path / "a.npz")] == ["u", "v", "pickled"]
    assert_reads_as(open_array(tmp_path / "a.npz", "v"), sample(4))
    with pytest.raises(ValueError, match=r"a\.npz holds several variables; name one of u, v"):
        open_array(tmp_path / "a.npz")
    with pytest.raises(KeyError, match="no variable 'w'; it has u, v"):
        open_array(tmp_path / "a.npz", "w")
    with pytest.raises(ValueError, match="pickled Python objects"):
        open_array(tmp_path / "a.npz", "pickled")


def test_a_deflated_member_reads_backwards(tmp_path):
    array = np.arange(1_200_000, dtype="i4") // 999
    np.savez_compressed(tmp_path / "a.npz", array)
    stored = open_array(tmp_path / "a.npz")
    for start in range(1_100_000, 0, -250_000):
        np.testing.assert_array_equal(read(stored, (range(start, start + 9),)), array[start : start + 9])


def test_a_corrupt_deflated_member(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", u=np.random.default_rng(0).random(20_000))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[100_000] ^= 0xFF
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(OSError, match=r"'u' in .*a\.npz is corrupt"):
        read(open_array(tmp_path / "a.npz"))


def damage(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_any_read_of_a_small_member_checks_all_of_it(tmp_path, write):
    write(tmp_path / "a.npz", u=np.random.default_rng(0).random(300_000))
    damage(tmp_path / "a.npz", 2_000_000)
    for _ in range(2):
        with pytest.raises(OSError, match=r"'u' in .*a\.npz is corrupt"):
            read(open_array(tmp_path / "a.npz"), (range(3),))


def test_a_large_member_is_checked_once_by_the_read_of_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "SMALL_MEMBER_BYTES", 1000)
    np.savez(path := tmp_path / "a.npz", array := sample((500, 400)))
    stored, summed, crc32 = open_array(path), [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data, crc: summed.append(len(data)) or crc32(data, crc))
    read(stored, (range(499), range(400)))
    assert not summed
    for _ in range(3):
        np.testing.assert_array_equal(read(stored, (range(499, 500), range(400))), array[-1:])
    assert sum(summed) == stored.size and max(summed) <= npz.PIECE_BYTES
    damage(path, 400_000)
    with pytest.raises(OSError, match="checksum"):
        read(open_array(path))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_member_of_a_name_counts(tmp_path):
    np.savez(path := tmp_path / "a.npz", u=sample(3))
    with zipfile.ZipFile(path, "a") as archive, archive.open("u.npy", "w") as member:
        np.save(member, sample(5))
    assert_reads_as(open_array(path), sample(5), boxes=0)


def test_a_pickle_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([None] * 999))
    with pytest.raises(ValueError, match=r"a\.npy holds pickled"):
        open_array(tmp_path / "a.npy")


@pytest.mark.parametrize("kept", [9, 50, 200, -1])
@pytest.mark.parametrize(("name", "write"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_truncation_is_found_at_open(tmp_path, name, write, kept):
    write(tmp_path / name, sample(100))
    os.truncate(tmp_path / name, kept % os.path.getsize(tmp_path / name))
    with pytest.raises(OSError, match=f"{name}.*truncated"):
        open_array(tmp_path / name)


@pytest.mark.parametrize("shape", [(10**15,), (10**30, 10**30), (-4,), (0, 10**30)])
def test_an_absurd_header_is_refused(tmp_path, shape):
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("u.npy", header.getvalue())
    for file in tmp_path.iterdir():
        with pytest.raises((OSError, ValueError), match=f"{file.name}.*(describes|claims)"):
            open_array(file)


def test_an_absurd_header_length_is_refused(tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    with pytest.raises(OSError, match="absurd length"):
        open_array(tmp_path / "a.npy")


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="maps are identified through /proc")
def test_memory_maps(tmp_path):
    path, array = tmp_path / "a.npy", sample((3000, 6), ">i4")
    np.save(path, array)
    mapped = np.load(path, mmap_mode="r")
    far = np.memmap(path, ">i4", "r", offset=mapped.offset + 4 * 9000)
    for view in (mapped, mapped.T, mapped[5:9], np.asarray(mapped)[7], mapped.view("u1"), far, far[3:]):
        assert_reads_as(from_memmap(view), np.array(view), boxes=3)
    for other in (array, mapped[::2], mapped.copy(), mapped + 1, mapped[:0], np.load(path, mmap_mode="c")):
        assert from_memmap(other) is None
    np.save(tmp_path / "b.npy", array + 1)
    os.replace(tmp_path / "b.npy", path)
    assert from_memmap(mapped) is None
