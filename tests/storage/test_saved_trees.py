"""`sh.save` of a tree, and `sh.load_tree`."""

import collections
import enum
import json
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
import zarr
from ml_dtypes import bfloat16

import sharded as sh
from sharded import P
from sharded.runtime import session
from sharded.storage.remote import retries
from tests.harness import use

W = np.arange(32.0).reshape(8, 4)
Moments = collections.namedtuple("Moments", "mean count")


@dataclass(frozen=True, slots=True)
class Layer:
    w: Any
    name: str = "dense"
    activation: Any = abs
    heads: int = field(default=2, metadata={"static": True})


@pytest.fixture(autouse=True)
def _mesh():
    use(4)
    with sh.set_mesh(sh.make_mesh((4,), ("i",))):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.zarr"


@pytest.fixture(params=["folder", "memory", "icechunk"])
def target(request, path):
    if request.param == "icechunk":
        icechunk = pytest.importorskip("icechunk")
        return icechunk.Repository.create(icechunk.local_filesystem_storage(str(path))).writable_session("main").store
    return path if request.param == "folder" else zarr.storage.MemoryStore()


def assert_same(found, expected):
    assert sh.tree.structure(found) == sh.tree.structure(expected)
    for x, y in zip(sh.tree.leaves(found), sh.tree.leaves(expected)):
        if isinstance(y, sh.Array | np.ndarray):
            assert type(x) is sh.Array
            np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)
        else:
            assert type(x) is type(y) and repr(x) == repr(y)


def failing():
    def fail(block):
        raise KeyError("no good")

    return sh.map_blocks(fail, sh.device_put(W, P("i")), dtype=float)


def test_everything_comes_back(target):
    keys = ["a/b", "a_b", "A_B", "", ".", "..", "zarr.json", "__x", "é", "x" * 300, "1", 1, None, (2, "t"), 1.5]
    tree = {
        "z": [w := sh.device_put(W, P("i")) * 2, (w, W.astype(bfloat16)), sh.ones(()), sh.zeros((0, 3), "i1")],
        "keys": {key: sh.full(2, n) for n, key in enumerate(keys)},
        "python": [None, True, 2**80, -0.0, float("nan"), 1j, "text", b"\xff", {}, [], ()],
        "numpy": [np.float32(0.1), bfloat16(3), np.True_, np.datetime64("2020-01"), np.str_("é"), np.str_("")],
    }
    sh.save(target, tree)
    assert_same(restored := sh.load_tree(target), tree)
    assert list(restored) == list(tree) and list(restored["keys"]) == keys
    sh.save(target, {})
    assert sh.load_tree(target) == {}
    assert not list(zarr.open_group(target, mode="r", use_consolidated=False))


def test_it_is_a_zarr_group_that_is_written_in_one_run_and_read_lazily(path):
    tree = {"layers": [{"w": sh.full((8, 4), n, device=P("i"))} for n in range(20)]}
    runs = session.current().awaited_runs
    sh.save(path, tree, attributes={"loss": 0.5}, compressors=None)
    assert session.current().awaited_runs == runs + 1
    group = zarr.open_group(path, mode="r")
    assert group.attrs["sharded_tree"]["version"] == 1 and group.attrs["loss"] == 0.5
    assert group["layers/3/w"][0, 0] == sh.load(path, "layers/3/w")[0, 0] == 3
    before = sh.stats().bytes_read
    sh.load_tree(path, P("i"))
    assert sh.stats().bytes_read == before


def test_it_is_restored_on_another_mesh(path):
    sh.save(path, {"a": {"w": sh.device_put(W, P("i")), "step": 3}, "b": W, "c": W})
    mesh = sh.make_mesh((2, 2), ("x", "y"))
    rows, both = sh.NamedSharding(mesh, P("y")), sh.NamedSharding(mesh, P("x", "y"))
    tree = sh.load_tree(path, {"a": both, "b": rows, "c": None})
    assert (tree["a"]["w"].sharding, tree["b"].sharding, tree["c"].committed) == (both, rows, False)
    assert_same(tree, {"a": {"w": W, "step": 3}, "b": W, "c": W})
    with pytest.raises(ValueError, match=r"cannot place tree\['a'\]\['w'\]"):
        sh.load_tree(path, P(None, None, "i"))


def test_classes_come_from_like(path):
    state = (Layer(sh.device_put(W, P("i"))), Moments(sh.ones(4), 7))
    sh.save(path, state)
    assert_same(sh.load_tree(path), ({"w": W, "name": "dense", "heads": 2}, {"mean": np.ones(4), "count": 7}))
    for like in (state, sh.eval_shape(lambda: state)):
        assert_same(restored := sh.load_tree(path, like=like), state)
        assert restored[0].w.sharding == state[0].w.sharding and not restored[1].mean.committed
    assert sh.load_tree(path, P(), like=state)[0].w.is_fully_replicated
    for layer, message in [
        (Layer(W.T), r"tree\[0\].w was saved with shape \(8, 4\)"),
        (Layer(W.astype("f4")), "saved as float64"),
        (Layer(None), "like has None"),
        ({}, "with 'w', which like lacks"),
        ({"w": W, "b": W}, "without 'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sh.load_tree(path, like=(layer, state[1]))


def test_text_and_enums_are_restored_unless_marked_as_static(path):
    phases = enum.Enum("phases", "warm cool")
    sh.save(path, Layer(W, "saved", phases.cool, heads=4))
    found = sh.load_tree(path, like=Layer(W, "fresh", phases.warm))
    assert (found.name, found.activation, found.heads) == ("saved", phases.cool, 2)


def test_lists_that_make_one_array_are_saved_as_that(path):
    sh.save(path, pair := [sh.asarray(W), sh.asarray(-W)])
    assert sh.load(path).shape == sh.load_tree(path).shape == (2, 8, 4)
    frozen, trained = sh.load_tree(path, P("i"), like=pair)
    sh.save(path, [frozen, trained + 1])
    assert_same([frozen, sh.load(path)[1]], [W, 1 - W])


def test_a_loop_saves_over_what_it_restored(target):
    sh.save(target, {"frozen": W, "w": W, "dropped": W, "step": 0})
    state = sh.load_tree(target, P("i"))
    first, dropped, losses = state["w"], state.pop("dropped"), []
    for _ in range(2):
        losses.append(state["w"].sum())
        state |= {"w": state["w"] + state["frozen"], "step": state["step"] + 1}
        sh.save(target, state)
    for found in (state, sh.load_tree(target)):
        assert_same(found, {"frozen": W, "w": 3 * W, "step": 2})
    assert_same([first, dropped, sh.stack(losses)], [W, W, W.sum() * np.array([1, 2])])


def test_the_devices_hold_nothing_old_that_is_not_needed(path):
    sh.save(path, {"w": W})
    state = {"w": sh.load_tree(path, P("i"))["w"] + 1}
    before = sh.stats().bytes_read
    sh.save(path, state)
    assert sh.stats().bytes_read - before <= 4 * W.nbytes


def test_a_loop_saves_over_one_array(path):
    sh.save(path, W)
    frozen = sh.load(path, device=P("i"))
    assert frozen.sum() == W.sum()
    sh.save(path, frozen)
    assert frozen.sum() == W.sum()
    w = sh.load(path, device=P("i"))
    loss, w = w.sum(), w + 1
    sh.save(path, w)
    assert (loss, w.sum()) == (W.sum(), W.sum() + W.size)


def test_a_failed_save_leaves_the_old_tree(target):
    sh.save(target, {"a": W})
    with pytest.raises(KeyError, match="no good"):
        sh.save(target, {"a": -W, "b": failing()})
    assert_same(sh.load_tree(target), {"a": W})
    assert not isinstance(target, os.PathLike) or os.listdir(target.parent) == [target.name]


def test_only_a_saved_tree_is_replaced(target):
    sh.save(target, W, name="w")
    with pytest.raises(FileExistsError, match="not a saved tree"):
        sh.save(target, {"w": -W})
    with pytest.raises(ValueError, match="open its arrays with"):
        sh.load_tree(target)
    assert_same(sh.load(target, "w"), W)


def test_mistakes_are_named_and_lose_nothing(path):
    sh.save(path, {"w": W})
    for tree, options, kind, message in [
        ({"a": [print]}, {}, TypeError, r"tree\['a'\]\[0\], a builtin"),
        ({print: W}, {}, TypeError, "keys of tree"),
        ({"w": W}, {"name": "x"}, TypeError, "not 'name'"),
        ({"w": W}, {"attributes": {"sharded_tree": 1}}, ValueError, "another name"),
        (W, {}, FileExistsError, "group"),
    ]:
        with pytest.raises(kind, match=message):
            sh.save(path, tree, **options)
    with pytest.raises(ValueError, match=r"not as a \.npy"):
        sh.save(path.with_suffix(".npy"), {"w": W})
    with pytest.raises(FileNotFoundError):
        sh.load_tree(path / "absent")
    (path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        sh.save(path, {"w": -W})
    assert_same(sh.load_tree(path), {"w": W})


@pytest.mark.parametrize("stray", [".git", "layer/best"])
def test_a_save_deletes_only_the_old_tree(path, stray):
    sh.save(path, tree := {"layer": {"w": W}})
    (path / ".DS_Store").touch()
    (path / stray).mkdir()
    with pytest.raises(FileExistsError, match=stray):
        sh.save(path, tree)
    (path / stray).rmdir()
    sh.save(path, tree)


def write_by_hand(path, **changes):
    fields = {"fields": [["w", {"array": 0}]], "class": "Layer", "static": [["heads", 2]]}
    scalars = [{"float": "inf"}, {"complex": "1j"}, {"bytes": "ff"}, {"scalar": "0300", "dtype": "<i2"}]
    tree = {"dict": [["layer", fields], [7, {"tuple": [None, True, "a", {"list": scalars}]}]]}
    described = {"version": 1, "arrays": ["any/name"], "tree": tree} | changes
    zarr.create_group(path, attributes={"sharded_tree": described}).create_array("any/name", data=W)


def test_version_1_opens_in_every_release(path):
    write_by_hand(path)
    expected = {"layer": {"w": W, "heads": 2}, 7: (None, True, "a", [np.inf, 1j, b"\xff", np.int16(3)])}
    assert_same(sh.load_tree(path), expected)


def test_a_newer_version_is_neither_read_nor_replaced(path):
    write_by_hand(path, version=2, arrays=None)
    for use_it in (sh.load_tree, lambda path: sh.save(path, {})):
        with pytest.raises(ValueError, match=r"version 2.*upgrade"):
            use_it(path)


@pytest.mark.parametrize("changes", [{"arrays": ["../other"]}, {"tree": {"array": 5}}, {"tree": {"x": 1}}])
def test_a_damaged_manifest_is_refused(path, changes):
    write_by_hand(path, **changes)
    with pytest.raises(OSError, match="damaged"):
        sh.load_tree(path)


def test_in_a_bucket_one_request_switches_readers_over(s3, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", (0.01,) * 4)
    url, where = s3.url("run"), {"storage_options": s3.options}
    sh.save(url, {"w": W, "frozen": W}, **where)
    s3.put("run/notes/a", b"kept")
    state = sh.load_tree(url, P("i"), **where)
    state["w"] += 1
    s3.fail(403, "PUT", "^run/zarr.json")
    with pytest.raises(OSError):
        sh.save(url, state, **where)
    assert_same(sh.load_tree(url, **where), {"w": W, "frozen": W})
    sh.save(url, state, **where)
    for found in (state, sh.load_tree(url, **where)):
        assert_same(found, {"w": W + 1, "frozen": W})
    folder = json.loads(s3.objects("run/zarr.json").popitem()[1])["attributes"]["sharded_tree"]["arrays"][0][:13]
    assert {key.split("/")[1] for key in s3.keys("run/")} == {folder, "notes", "zarr.json"}


def test_a_reader_never_takes_the_deleted_chunks_of_an_old_tree_for_zeros(s3):
    url, where, w = s3.url("run"), {"storage_options": s3.options}, W.astype(bfloat16)
    sh.save(url, {"w": w}, **where)
    old = s3.objects("run/")
    s3.requests.clear()
    sh.save(url, {"w": -w}, **where)
    deleted = [each.path for each in s3.requests if each.method == "DELETE" and each.path in old]
    assert [key.endswith("zarr.json") for key in deleted] == [True, True, False]
    assert_same(sh.load_tree(url, **where), {"w": -w})

    def switch():  # after the reader has the old metadata, and before it lists the chunks
        s3.put("run/zarr.json", new)

    new = s3.objects("run/zarr.json")["run/zarr.json"]
    s3.put("run/zarr.json", old["run/zarr.json"])
    s3.fail(switch, "GET", "prefix=run/save-")
    with pytest.raises(OSError, match="changed"):
        sh.load_tree(url, **where)
