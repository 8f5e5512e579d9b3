"""Two-dimensional Navier-Stokes flow in a periodic box, by a pseudo-spectral method.

The solver is plain NumPy code. It runs on NumPy's arrays and on four simulated devices, and the results are compared.

python examples/spectral_solver.py
"""

import numpy as np

import sharded as sh

SIZE, STEPS, TIME_STEP, VISCOSITY = 128, 10, 0.02, 0.005


def simulate(xp, vorticity):
    """The vorticity after `STEPS` midpoint steps, in which viscosity is integrated exactly."""
    n = len(vorticity)
    kx, ky = xp.meshgrid(xp.fft.rfftfreq(n, 1 / n), xp.fft.fftfreq(n, 1 / n))
    k2 = kx**2 + ky**2
    unaliased = (abs(kx) < n / 3) & (abs(ky) < n / 3)
    half_decay = xp.exp(-VISCOSITY * k2 * TIME_STEP / 2)

    def gradient(spectrum):
        return xp.fft.irfft2(1j * kx * spectrum), xp.fft.irfft2(1j * ky * spectrum)

    def advection(spectrum):
        stream_x, stream_y = gradient(spectrum / xp.maximum(k2, 1))
        vorticity_x, vorticity_y = gradient(spectrum)
        return xp.fft.rfft2(stream_x * vorticity_y - stream_y * vorticity_x) * unaliased

    spectrum = xp.fft.rfft2(vorticity)
    for _ in range(STEPS):
        midpoint = half_decay * (spectrum + TIME_STEP / 2 * advection(spectrum))
        spectrum = half_decay * (half_decay * spectrum + TIME_STEP * advection(midpoint))
    return xp.fft.irfft2(spectrum)


def two_vortices():
    y, x = np.mgrid[:SIZE, :SIZE] * (2 * np.pi / SIZE) - np.pi
    return 4 * sum(np.exp(-4 * ((x - centre) ** 2 + y**2)) for centre in (-0.6, 0.6))


def main():
    start = two_vortices()
    with sh.init(devices=4, backend="local", split_above=0):
        end = simulate(sh, sh.asarray(start))
        print(f"enstrophy: {np.mean(start**2):.6f} -> {float((end**2).mean()):.6f}")
        print(f"shards: {[shard.data.shape for shard in end.addressable_shards]}")
        print(f"largest difference from NumPy: {float(abs(end - simulate(np, start)).max()):.1e}")


if __name__ == "__main__":
    main()
