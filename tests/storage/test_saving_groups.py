"""Shards, attributes and nested names, in a folder and in a store."""

import json

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, ShardingCodec

import sharded as sh
from tests.harness import counted, normal, use

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

DATA = normal(21, 34)


@pytest.fixture(params=["folder", "store"])
def target(request, tmp_path):
    use(2)
    return tmp_path / "a.zarr" if request.param == "folder" else zarr.storage.MemoryStore()


@pytest.mark.parametrize(
    "compressors", ["auto", None, BloscCodec(), Crc32cCodec()], ids=lambda each: type(each).__name__
)
@pytest.mark.parametrize(
    ("chunks", "shards", "expected"),
    [((4, 5), (8, 15), ((4, 5), (8, 15))), (4, -1, ((4, 4), (24, 36))), (None, 16, ((16, 16), (16, 16)))],
)
def test_shards(target, chunks, shards, expected, compressors):
    values = DATA.copy()
    values[:8, :20] = 0
    sh.save(target, values, chunks=chunks, shards=shards, compressors=compressors)
    stored = zarr.open_array(target, mode="r")
    assert (stored.chunks, stored.shards) == expected
    np.testing.assert_array_equal(stored[...], values)


def test_the_chunks_that_were_asked_for_are_stored(target, tmp_path):
    x = sh.asarray(DATA).rechunk((5, -1)) + 1
    sh.save([target, tmp_path / "a.npy"], [x, x])
    assert zarr.open_array(target, mode="r").chunks == (5, 34)


def test_to_zarr_fills_shards_whose_index_comes_first(tmp_path):
    use(2)
    xr.Dataset({"t": (("y", "x"), DATA)}).to_zarr(tmp_path, consolidated=False)
    serializer = ShardingCodec(chunk_shape=(4, 5), index_location="start")
    layout = {"chunks": (8, 15), "serializer": serializer, "compressors": None, "dimension_names": ("y", "x")}
    zarr.create_array(tmp_path / "t", shape=DATA.shape, dtype="f8", overwrite=True, **layout)
    xr.Dataset({"t": (("y", "x"), sh.asarray(-DATA))}).to_zarr(tmp_path, mode="r+", consolidated=False)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "t")[...], -DATA)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_nested_names_make_groups_and_keep_what_they_hold(target, zarr_format):
    attributes = {"scale": np.float32(0.5), "range": np.arange(2)}
    sh.save(target, DATA, name="a/b/u", zarr_format=zarr_format, group_attributes={"": {"k": 1}, "a/b": {"k": 2}})
    sh.save(target, DATA[0], name="a/c/d/v", dims="x", attributes=attributes, group_attributes={"": {"m": 3}})
    sh.save(target, DATA + 1, name="a/b/u", group_attributes={"a": {"k": 4}})
    for root in (zarr.open_consolidated(target), zarr.open_group(target, use_consolidated=False)):
        assert [dict(each.attrs) for each in (root, root["a"], root["a/b"])] == [{"k": 1, "m": 3}, {"k": 4}, {"k": 2}]
        assert (root["a/c/d/v"].attrs["scale"], root["a/c/d/v"].attrs["range"]) == (0.5, [0, 1])
        np.testing.assert_array_equal(root["a/b/u"][...], DATA + 1)
    assert xr.open_zarr(target, group="a/c/d", chunks=None).v.dims == ("x",)
    for name, message in [("a/b/u/w", "cannot hold"), ("a/b", "never replaced")]:
        with pytest.raises(FileExistsError, match=message):
            sh.save(target, DATA, name=name)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunks": 4, "shards": 6}, ValueError, "multiple of the chunks"),
        ({"shards": "auto"}, ValueError, "shards='auto' does not suit"),
        ({"shards": 8, "zarr_format": 2}, ValueError, "as Zarr"),
        ({"attributes": {"when": object()}}, TypeError, "cannot be stored as JSON"),
        ({"attributes": ["a"]}, TypeError, "must be a dict"),
        ({"name": "a/u", "group_attributes": {"ome": {}}}, ValueError, "no group above"),
        ({"name": ["u", "v"], "group_attributes": {"w": {}}}, ValueError, "no group above"),
        ({"name": ["u", "u"]}, ValueError, "given twice"),
        ({"name": ["u", "u/v"]}, ValueError, "cannot also hold"),
        ({"name": ["u", "v", "w"]}, ValueError, "3 names need a list of 3"),
    ],
)
def test_bad_options_leave_nothing(target, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        sh.save(target, [DATA, DATA] if isinstance(options.get("name"), list) else DATA, **options)
    assert not list(tmp_path.iterdir()) and not getattr(target, "_store_dict", None)


def multiscales(levels):
    scales = [[{"type": "scale", "scale": [2.0**level] * 2}] for level in range(levels)]
    datasets = [{"path": str(level), "coordinateTransformations": scale} for level, scale in enumerate(scales)]
    axes = [{"name": name, "type": "space"} for name in "yx"]
    return {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}


def test_ome_zarr_with_a_pyramid_and_labels_takes_one_read(tmp_path):
    use(2)
    np.save(tmp_path / "in.npy", values := np.arange(64 * 96, dtype="u2").reshape(64, 96))
    image = sh.load(tmp_path / "in.npy")
    arrays = {"0": image, "1": image + 1, "labels/cells/0": image // 1000}
    groups = {
        "": {"ome": multiscales(2)},
        "labels": {"ome": {"version": "0.5", "labels": ["cells"]}},
        "labels/cells": {"ome": multiscales(1) | {"image-label": {}}},
    }
    options = {"name": list(arrays), "dims": ("y", "x"), "chunks": 16, "shards": 32, "group_attributes": groups}
    assert counted(lambda: sh.save(tmp_path / "ome", list(arrays.values()), **options)).bytes_read == values.nbytes
    for path, attributes in groups.items():
        assert json.loads((tmp_path / "ome" / path / "zarr.json").read_text())["attributes"] == attributes
    labels = zarr.open_group(tmp_path / "ome")["labels/cells/0"]
    assert labels.metadata.dimension_names == ("y", "x")
    np.testing.assert_array_equal(labels[...], values // 1000)
    np.testing.assert_array_equal(sh.load(tmp_path / "ome", "labels/cells/0"), values // 1000)
