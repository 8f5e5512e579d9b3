import subprocess
import sys

PROGRAM = """
import llvmlite.binding, numpy as np, sharded as sh
from sharded.kernels.compiled import llvm

def refuse(*args):
    raise PermissionError("no executable memory")

llvmlite.binding.check_jit_execution = llvm.load = refuse
sh.init(2, backend="local", memory_limit="64MiB")
a = np.random.default_rng(0).random(1 << 22)
x = sh.asarray(a)
for work in [
    lambda xp, x: (xp.exp(x[::-1]) * 2 + x**3 + xp.hypot(x, 2)).sum(),
    lambda xp, x: xp.cumsum(x),
    lambda xp, x: xp.cumsum(x.reshape(-1, 4), axis=0),
    lambda xp, x: xp.sort(x),
    lambda xp, x: xp.interp(x[: 1 << 18], [0, 0.5, 1], [1, 3, 2]),
    lambda xp, x: x.reshape(-1, 16) @ x[:64].reshape(16, 4),
]:
    np.testing.assert_allclose(sh.device_get(work(sh, x)), work(np, a), rtol=1e-9)
"""


def test_numpy_does_the_work_of_every_compiled_kernel():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
