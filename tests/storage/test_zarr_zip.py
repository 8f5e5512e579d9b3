import shutil

import pytest
import zarr

from sharded.storage import list_arrays, open_array
from tests.storage.reading import assert_reads_as, read, sample

ARRAY = sample((7, 5))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_in_a_zip_store(tmp_path, zarr_format):
    def write(array):
        with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
            zarr.create_array(store, data=array, chunks=(3, 2), zarr_format=zarr_format)

    write(ARRAY)
    assert_reads_as(stored := open_array(tmp_path / "a.zip"), ARRAY, boxes=3)
    write(ARRAY + 1)
    with pytest.raises(OSError, match="changed"):
        read(stored)
    assert_reads_as(open_array(tmp_path / "a.zip"), ARRAY + 1, boxes=0)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("with_folder", [False, True])
def test_a_group_that_was_zipped(tmp_path, zarr_format, with_folder):
    for name in ("u", "g/v"):
        zarr.create_array(tmp_path / "in/a.zarr", name=name, data=ARRAY, chunks=(3, 2), zarr_format=zarr_format)
    path = shutil.make_archive(tmp_path / "a", "zip", tmp_path / ("in" if with_folder else "in/a.zarr"))
    assert [stored.name for stored in list_arrays(path)] == ["g/v", "u"]
    assert_reads_as(open_array(path, "g/v"), ARRAY, boxes=3)
