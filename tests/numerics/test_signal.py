import numpy as np
import pytest

import sharded as sh
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, normal, use


def framed(x, n_fft, hop):
    return np.stack([x[..., at : at + n_fft] for at in range(0, x.shape[-1] - n_fft + 1, hop)], -1)


@pytest.mark.parametrize(("n_fft", "hop"), [(8, 2), (7, 3), (4, 6), (23, 1)])
def test_stft_transforms_each_frame(put, n_fft, hop):
    x = normal(23)
    assert_same(sh.signal.stft(put(x), n_fft, hop, False), np.fft.rfft(framed(x, n_fft, hop), axis=0))


def test_stft_centres_the_signal_and_a_short_window(put):
    z, window = normal(2, 19, dtype="c8"), normal(5, dtype="f4")
    frames = framed(np.pad(z, [(0, 0), (4, 4)], "reflect"), 8, 2) * np.pad(window, (1, 2))[:, None]
    expected = np.fft.fft(frames, axis=1, norm="ortho")
    pairs = sh.signal.stft(put(z), 8, window=window, normalize=True, return_complex=False)
    assert_same(pairs, np.stack([expected.real, expected.imag], -1))


def test_derivatives():
    use(1)

    def function(x, window):
        return (sh.view_as_complex(sh.signal.stft(x, 5, 2, window=window, return_complex=False) ** 2),)

    check_derivatives(function, [normal(11), normal(5)], order=2)


def test_writes_pass_through_complex_views(put):
    z = put(np.arange(4) * 1j)
    pairs = sh.view_as_real(z)
    pairs[1, 0] = 5
    sh.view_as_complex(pairs)[2] = 7 + 8j
    z[3] = 9
    assert_same(z, np.array([0, 5 + 1j, 7 + 8j, 9]))
    assert_same(pairs, np.array([[0.0, 0], [5, 1], [7, 8], [9, 0]]))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "must be positive", lambda x: sh.signal.stft(x, 4, 0)),
        (ValueError, "at least 8 samples", lambda x: sh.signal.stft(x, 8, center=False)),
        (ValueError, "window must be", lambda x: sh.signal.stft(x, 4, window=x)),
        (ValueError, "length 2", sh.view_as_complex),
        (TypeError, "float32 or wider", lambda x: sh.view_as_complex(x.astype(int))),
        (TypeError, "complex array", sh.view_as_real),
    ],
)
def test_bad_arguments(put, error, message, call):
    with pytest.raises(error, match=message):
        call(put(normal(6)))
