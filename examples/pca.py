"""scikit-learn's PCA of a file that is larger than the devices' memory.

    python examples/pca.py

The file is a noisy mixture of three hidden signals, so three components explain nearly all of it.
scikit-learn calls sharded through the Array API standard, and its results are sharded arrays.
"""

import os
import tempfile

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is imported

import numpy as np
import sklearn
from sklearn.decomposition import PCA

import sharded as sh

SAMPLES, FEATURES, SIGNALS = 100_000, 24, 3
MIB = 1 << 20


def write_samples(path):
    rng = sh.random.default_rng(0)
    mixed = rng.normal(size=(SAMPLES, SIGNALS)) @ rng.normal(size=(SIGNALS, FEATURES))
    sh.save(path, mixed + rng.normal(10, 0.1, mixed.shape))


def main():
    sklearn.set_config(array_api_dispatch=True)
    with tempfile.TemporaryDirectory() as folder, sh.init(devices=2, backend="local", memory_limit="4MiB"):
        write_samples(path := os.path.join(folder, "samples.npy"))
        x = sh.load(path)
        model = PCA(n_components=SIGNALS + 1, svd_solver="full").fit(x)
        scores = model.transform(x)
        print("explained:", *(f"{share:.4f}" for share in np.asarray(model.explained_variance_ratio_)))
        print(f"error of the reconstruction: {float((model.inverse_transform(scores) - x).std()):.3f}")
        print(f"scores: {scores.shape} in {len(scores.addressable_shards)} shards")
        print(f"file: {x.nbytes / MIB:.1f} MiB; peak on a device: {sh.stats().peak_bytes_per_device / MIB:.1f} MiB")


if __name__ == "__main__":
    main()
