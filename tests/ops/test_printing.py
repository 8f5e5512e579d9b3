"""Arrays print as NumPy's do, from their corners alone."""

import numpy as np
import pytest

import sharded as sh
from tests.harness import counted, integers, normal, use

VALUES = [
    normal(),
    normal(0, 3),
    normal(7, 4, dtype="f4"),
    normal(2000) * 1e3,
    normal(40, 5, 9, dtype="c8"),
    integers(7, 6, 50, dtype="i2"),
    integers(1500) > 4,
    integers(1500).astype("M8[D]"),
    integers(50, 50).astype("U3"),
]


@pytest.mark.parametrize("options", [{}, {"threshold": 5, "edgeitems": 1, "precision": 2, "linewidth": 40}])
@pytest.mark.parametrize("value", VALUES, ids=lambda value: f"{value.dtype}{value.shape}")
def test_text_is_numpys(value, options):
    use(3)
    x = sh.asarray(value)
    with np.printoptions(**options):
        assert repr(x) == repr(value).replace("array", "Array")
        assert str(x) == f"{x}" == str(value)
        assert np.array2string(x, separator=";") == np.array2string(value, separator=";")


def test_a_petabyte_prints_from_its_corners():
    use(3)
    x = sh.arange(10**7)[:, None] + sh.zeros(10**7 + 4 * 10**6)
    assert counted(lambda: repr(x)).bytes_to_driver <= 36 * 8
    assert "9.999999e+06]]" in repr(x)
    with np.printoptions(threshold=10**18):
        assert "shape=(10000000, 14000000)" in repr(x)


def test_arrays_without_values_print(put):
    x, gone = put(normal(7)), put(normal(7))
    gone.delete()
    assert repr(gone) == str(gone) == "Array(<deleted>)"
    seen = []
    sh.vmap(lambda row: seen.append(repr(row)) or row)(put(normal(7, 2)))
    assert seen == ["Array(<traced>, shape=(2,), dtype=float64)"]
    sh.shutdown()
    assert "shutdown" in repr(x)


def test_format_applies_to_one_number(put):
    x = put([1.0, 2.5])
    assert f"{x.sum():.2f} {x.argmax():03d}" == "3.50 001"
    with pytest.raises(TypeError, match=r"shape \(2,\)"):
        format(x, ".2f")
