import os
import sys

import numpy as np
import pytest
import tifffile

import sharded as sh
from sharded.storage.extras import tiff
from tests.harness import assert_same, counted, integers, use

STACK = integers(5, 40, 50, high=60000, dtype="u2")
RGB = integers(2, 40, 50, 3, high=256, dtype="u1")
GREY = {"photometric": "minisblack"}
KINDS = {
    "plain": (STACK, {}),
    "big_endian": (STACK, {"byteorder": ">", "bigtiff": True}),
    "no_metadata": (STACK, {"metadata": None, "compression": "zlib"}),
    "one_ifd": (STACK, {"truncate": True}),
    "strips": (STACK, {"compression": "zlib", "rowsperstrip": 7, "predictor": True, "byteorder": ">"}),
    "tiles": (STACK, {"tile": (16, 32), "compression": "lzw"}),
    "plain_tiles": (STACK / 7, {"tile": (16, 16)}),
    "volume": (STACK, {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"}),
    "rgb": (RGB, {"tile": (32, 16), "compression": "zlib"}),
    "planar": (RGB.transpose(0, 3, 1, 2), {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}),
    "jpeg": (RGB, {"tile": (16, 16), "compression": "jpeg"}),
    "bits": (STACK > 30000, {}),
    "unit_axes": (STACK[:, None, :1, :, None], {"compression": "zlib", **GREY}),
    "line": (STACK[0, 0], {"compression": "zlib"}),
    "imagej": (STACK[:4].reshape(2, 2, 40, 50), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
    "ome": (STACK[:4].reshape(2, 1, 2, 40, 50), {"ome": True, "compression": "zlib", "metadata": {"axes": "TZCYX"}}),
}


@pytest.fixture(autouse=True)
def devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use(2, block_bytes=8192)


def check(x, expected):
    steps = (slice(None, None, -3),) * x.ndim
    points = tuple(np.array([0, length - 1, length // 2]) for length in x.shape)
    assert_same([x[steps], x[..., 1:], x[points]], [expected[steps], expected[..., 1:], expected[points]])
    assert_same(x, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_gives_what_tifffile_reads(kind):
    data, options = KINDS[kind]
    tifffile.imwrite("a.tif", data, **options)
    check(sh.load("a.tif"), tifffile.imread("a.tif"))


@pytest.mark.parametrize("options", [{}, {"metadata": None, "byteorder": ">"}, {"compression": "zlib"}])
def test_pages_that_were_appended_are_a_stack(options):
    for page in STACK:
        tifffile.imwrite("a.tif", page, append=True, **options)
    check(sh.load("a.tif"), STACK)


def test_only_the_tiles_that_are_needed_are_read():
    tifffile.imwrite("a.tif", STACK, tile=(16, 16), compression="zlib")
    use(1)
    assert counted(lambda: sh.load("a.tif")[3, 17:20, 3].tolist()).bytes_read == 16 * 16 * 2


def test_tiles_that_were_left_out_are_zero():
    tile = np.ones((16, 16), "u1")
    tifffile.imwrite("a.tif", iter([tile, None, None, tile]), shape=(32, 32), dtype="u1", tile=(16, 16))
    assert_same(sh.load("a.tif"), np.kron(np.eye(2, dtype="u1"), tile))


def test_series_and_levels_have_names():
    with tifffile.TiffWriter("pyramid.ome.tif") as file:
        file.write(STACK, subifds=1, tile=(16, 16))
        file.write(STACK[:, ::2, ::2], subfiletype=1, tile=(16, 16))
    assert_same([sh.load("pyramid.ome.tif"), sh.load("pyramid.ome.tif", "0/1")], [STACK, STACK[:, ::2, ::2]])
    with tifffile.TiffWriter("wells.ome.tif") as file:
        file.write(STACK[0])
        file.write(STACK[1])
    assert_same(sh.load("wells.ome.tif", "1"), STACK[1])
    with pytest.raises(ValueError, match="name one of 0, 1"):
        sh.load("wells.ome.tif")


def test_a_glob_is_joined_or_stacked():
    for z, page in enumerate(STACK):
        tifffile.imwrite(f"z{5 * z}.tif", page, compression="zlib" if z > 2 else None)
    check(sh.load("z*.tif", stack=True), STACK)
    assert_same(sh.load("z*.tif", axis=-1, stack=True), STACK.transpose(1, 2, 0))
    assert_same([sh.load("z*.tif"), sh.load("z0.tif", stack=True)], [STACK.reshape(-1, 50), STACK[:1]])
    tifffile.imwrite("z99.tif", STACK[0, 1:])
    with pytest.raises(ValueError, match=r"cannot join .*z99"):
        sh.load("z*.tif", stack=True)


def test_an_ome_series_in_several_files_is_read_once_and_whole():
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(5)
    )
    for z, page in enumerate(STACK):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{z}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="50" SizeY="40" '
            f'SizeZ="5" SizeC="1" SizeT="1"><Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(f"z{z}.ome.tif", page, description=xml, metadata=None, compression="zlib")
    check(sh.load("z*.ome.tif"), STACK)
    x = sh.load("z1.ome.tif")
    os.remove("z4.ome.tif")
    assert_same(x[:4], STACK[:4])
    with pytest.raises(FileNotFoundError, match="z4"):
        x.sum().item()
    with pytest.raises(OSError, match="1 of its pages are missing"):
        sh.load("z0.ome.tif")


@pytest.mark.parametrize("kind", ["plain", "no_metadata", "one_ifd", "tiles", "imagej"])
def test_a_truncated_file_is_refused(kind):
    data, options = KINDS[kind]
    tifffile.imwrite("a.tif", data, **options)
    size = os.path.getsize("a.tif")
    for kept in size * 9 // 10, size // 2, 100, 8, 4:
        os.truncate("a.tif", kept)
        with pytest.raises(OSError, match=r"a\.tif"):
            sh.load("a.tif")


def test_a_corrupt_or_changed_file_is_an_error():
    tifffile.imwrite("a.tif", STACK, tile=(16, 16), compression="zlib")
    before = sh.load("a.tif")
    with tifffile.TiffFile("a.tif") as file:
        offset = file.pages[2].dataoffsets[5]
    with open("a.tif", "r+b") as file:
        file.seek(offset + 9)
        file.write(b"damage")
    with pytest.raises(OSError, match="has changed"):
        before.sum().item()
    with pytest.raises(OSError, match=r"chunk \(2, 1, 1\) of .*a\.tif is corrupt"):
        sh.load("a.tif").sum().item()


def test_a_page_with_too_few_tiles_is_refused():
    tifffile.imwrite("a.tif", STACK[0], tile=(16, 16), compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+b") as file:
        (tag := file.pages[0].tags["TileOffsets"]).overwrite(tag.value[:1])
    with pytest.raises(OSError, match="too few strips or tiles"):
        sh.load("a.tif")


def test_a_missing_extra_is_named(monkeypatch):
    tifffile.imwrite("a.tif", STACK)

    class Page:
        compression = 5

        def decode(self):
            raise ValueError("LZW requires the 'imagecodecs' package")

    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match=r"needs imagecodecs.*\[tiff\]"):
        tiff._decoder_of(Page(), "a.tif")()
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ImportError, match=r"needs tifffile.*\[tiff\]"):
        sh.load("a.tif")
