import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import sharded as sh
from tests.harness import counted, use


def placed(shape, mesh_shape, *spec):
    use(int(np.prod(mesh_shape)))
    mesh = sh.make_mesh(mesh_shape, tuple("abc")[: len(mesh_shape)])
    return sh.zeros(shape, device=sh.NamedSharding(mesh, sh.P(*spec)))


def drawn(x, **options):
    sh.visualize_sharding(x, file=(file := io.StringIO()), **options)
    return file.getvalue()


def parsed(html):
    return ElementTree.fromstring(html)


def test_uneven_shards_with_replicas(capsys):
    sh.visualize_sharding(placed((7, 4), (2, 2, 2), "a", "b"))
    assert capsys.readouterr().out.splitlines() == [
        "array:      float64[7, 4], 224 B",
        "sharding:   P('a', 'b') on Mesh('a': 2, 'b': 2, 'c': 2)",
        "shards:     4 of shape (3, 2) to (4, 2), 2 copies of each",
        "per device: up to 64 B",
        "      0:2   2:4",
        "    +-----+-----+",
        "0:4 | 0,1 | 2,3 |",
        "    +-----+-----+",
        "4:7 | 4,5 | 6,7 |",
        "    +-----+-----+",
    ]


@pytest.mark.parametrize(
    ("shape", "spec", "expected"),
    [
        ((), (), "| 0-7 |"),
        ((3,), (("a", "b"),), "| 0,1 | 2,3 | 4,5 | (6,7) |"),
        ((0, 4), ("a",), "2 empty"),
        ((4, 5, 6, 7), (None, "c", None, "a"), "axis 1 down, axis 3 across"),
        ((4, 4, 4), ("a", "b", "c"), "[:, :, 2:4]"),
    ],
)
def test_any_rank_is_drawn(shape, spec, expected):
    x = placed(shape, (2, 2, 2), *spec)
    assert expected in drawn(x)
    hints = [each.text for each in parsed(x._repr_html_()).iterfind(".//{*}title")]
    assert len(hints) == len({str(index) for index in x.sharding.devices_indices_map(shape).values()}) or not x.size


def test_colour_is_for_terminals(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    x = placed((8,), (2, 2, 2), "a")
    assert "\x1b" not in drawn(x) and "\x1b" in drawn(x, use_color=True)
    monkeypatch.setenv("TERM", "xterm")
    for no_color in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_color)
        sh.visualize_sharding(x, file=(terminal := Terminal()))
        assert ("\x1b" in terminal.getvalue()) != bool(no_color)


@pytest.mark.parametrize("spec", [(("a", "b"),), (None, ("a", "b")), ("a", "b"), (None, "b")])
def test_512_devices_fit_on_a_screen(spec, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    x = placed((1 << 20, 1 << 20), (16, 32), *spec)
    lines = drawn(x).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and "511 " in lines[-2]
    assert len(x._repr_html_()) < 30_000


def test_a_notebooks_text_has_no_values_but_a_terminals_does(monkeypatch):
    x = placed((8,), (2, 2, 2), "a")
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert x._repr_mimebundle_(include=None, exclude=None)["text/plain"].startswith("Array(float64[8], 64 B; P('a')")
    monkeypatch.delitem(sys.modules, "ipykernel")
    assert x._repr_mimebundle_(include=None, exclude=None) is None


def test_only_sharded_arrays_are_drawn():
    with pytest.raises(TypeError, match="device_put"):
        sh.visualize_sharding(np.ones(3))


def test_notebook_views_compute_nothing_and_keep_text_as_text():
    use(8)
    markup = "<b onclick=x>&"
    x = sh.device_put(np.ones((8, 8)), sh.NamedSharding(sh.make_mesh((8,), (markup,)), sh.P(markup)))

    def function(block):
        return block

    function.__name__ = markup
    y = eval(compile("sh.map_blocks(function, x, dtype=float).sum(axis=0)", markup, "eval"), {"sh": sh, **locals()})
    y.name = markup
    pages = []
    assert counted(lambda: pages.extend([y._repr_html_(), sh.explain(y)._repr_html_()])).driver_calls == 0
    for page in pages:
        assert markup not in page and markup in "".join(parsed(page).itertext())
    assert len(parsed(pages[1]).findall(".//{*}svg")) == len(sh.explain(y).stages)
