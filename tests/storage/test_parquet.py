import os
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sharded as sh
from sharded.storage.extras import parquet
from tests.harness import assert_same, counted, integers, normal, use

N = 1000
HOLES = np.arange(N) % 301 == 300
VECTORS = normal(N, 3, dtype="f4")
TIMES = np.datetime64("2020", "ms") + np.arange(N)
COLUMNS = {
    "nested": (pa.array([{"a": 1, "b": None}] * N, pa.struct([("a", pa.int8()), ("b", pa.int8())])), None),
    "text": (pa.array(["a"] * N), None),
    "float": (pa.array(normal(N)), normal(N)),
    "a.b": (pa.array(integers(N, dtype="u2")), integers(N, dtype="u2")),
    "bool": (pa.array(HOLES), HOLES),
    "float_nulls": (pa.array(VECTORS[:, 0], mask=HOLES), np.where(HOLES, np.nan, VECTORS[:, 0])),
    "int_nulls": (pa.array(integers(N), mask=HOLES), np.where(HOLES, np.nan, integers(N))),
    "bool_nulls": (pa.array(integers(N) > 9, mask=HOLES), np.where(HOLES, np.nan, integers(N) > 9)),
    "zoned": (
        pa.array(TIMES, pa.timestamp("ms", "Asia/Tokyo"), HOLES),
        np.where(HOLES, np.datetime64("NaT", "ms"), TIMES),
    ),
    "date": (pa.array(TIMES.astype("M8[D]")), TIMES.astype("M8[D]")),
    "duration": (pa.array(TIMES - TIMES[0]), TIMES - TIMES[0]),
    "category": (pa.array(integers(N)).dictionary_encode(), integers(N)),
    "vectors": (pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 3), VECTORS),
    "matrices": (pa.array(integers(N, 2, 2).tolist(), pa.list_(pa.list_(pa.int64(), 2), 2)), integers(N, 2, 2)),
    "tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(integers(N, 2, 3)), integers(N, 2, 3)),
    "lists": (
        pa.array([None if hole else row for hole, row in zip(HOLES, integers(N, 2).tolist())]),
        np.where(HOLES[:, None], np.nan, integers(N, 2)),
    ),
}
TABLE = pa.table({name: column for name, (column, _) in COLUMNS.items()})
EXPECTED = {name: values for name, (_, values) in COLUMNS.items() if values is not None}


@pytest.fixture(autouse=True)
def devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parquet, "WINDOW_BYTES", 1000)
    use(2, block_bytes=2048)


@pytest.mark.parametrize("statistics", [True, False])
def test_columns_of_every_type_in_uneven_row_groups(statistics):
    with pq.ParquetWriter("t.parquet", TABLE.schema, write_statistics=statistics) as file:
        for start, stop in (0, 10), (10, 10), (10, 700), (700, N):
            file.write_table(TABLE[start:stop])
    for name, values in EXPECTED.items():
        x = sh.load("t.parquet", name)
        assert_same(
            [x[::-7], x[[900, 3, 300]], x + 0 if name == "float" else x], [values[::-7], values[[900, 3, 300]], values]
        )


def test_several_columns_of_several_files():
    for part, (start, stop) in enumerate([(0, 250), (250, 250), (250, N)]):
        pq.write_table(TABLE[start:stop], f"part.{part}.parquet", row_group_size=300)
    names = ["int_nulls", "float", "a.b", "float"]
    assert_same(sh.load("part.*.parquet", names), np.column_stack([EXPECTED[name] for name in names]))
    assert_same(sh.load("part.*.parquet", "int_nulls"), EXPECTED["int_nulls"])
    assert_same(sh.load("part.*.parquet", "vectors"), VECTORS)
    assert_same(sh.load("part.0.parquet", ["vectors"])[:, 0, 1], VECTORS[:250, 1])


def test_a_pass_decodes_a_large_row_group_once_and_closes_it(monkeypatch):
    pq.write_table(TABLE, "t.parquet")
    x, starts, iterate = sh.load("t.parquet", "float"), [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *args, **kw: starts.append(1) or iterate(*args, **kw))
    assert counted(lambda: x.sum().item()).bytes_read == x.nbytes
    assert len(starts) == sh.device_count() and not parquet._CURSORS


def test_the_only_column_besides_an_index_needs_no_name():
    pd.DataFrame({"a": [1.0, 2.0]}, index=[7, 3]).iloc[[0, 1, 0]].to_parquet("t.parquet")
    assert sh.load("t.parquet").tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        (None, ValueError, "name one of nested, text, float"),
        ("text", ValueError, "'text' in .* has the type string"),
        (["float", "nested"], ValueError, "has the type struct"),
        (["float", "flaot"], KeyError, "no variable 'flaot'; it has nested, text"),
        (["float", "date"], ValueError, r"float is float64, date is datetime64\[D\]"),
        (["float", "vectors"], ValueError, r"vectors is float32\[3\]"),
        ([], TypeError, "list of Parquet columns"),
    ],
)
def test_what_is_no_array_is_refused(name, error, message):
    pq.write_table(TABLE, "t.parquet")
    with pytest.raises(error, match=message):
        sh.load("t.parquet", name)


def test_bad_files_are_errors(monkeypatch):
    np.savez("a.npz", a=[1], b=[2])
    with pytest.raises(TypeError, match="only the columns of a Parquet file"):
        sh.load("a.npz", ["a", "b"])
    pq.write_table(pa.table({"a": [[1, 2], [3], [4, 5, 6]]}), "t.parquet")
    with pytest.raises(OSError, match="lists differ in length"):
        sh.load("t.parquet").tolist()
    before = sh.load("t.parquet")
    pq.write_table(TABLE.select(["float"]), "t.parquet", write_page_checksum=True, use_dictionary=False)
    with pytest.raises(OSError, match="has changed"):
        before.tolist()
    with open("t.parquet", "r+b") as file:
        file.seek(4000)
        file.write(b"damage")
    with pytest.raises(OSError, match=r"t\.parquet is corrupt"):
        sh.load("t.parquet").tolist()
    os.truncate("t.parquet", 5000)
    with pytest.raises(OSError, match=r"t\.parquet cannot be read as Parquet"):
        sh.load("t.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"needs pyarrow.*\[parquet\]"):
        sh.load("t.parquet")
