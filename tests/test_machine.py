import os
import subprocess
import sys

import psutil
import pytest

from sharded import machine

V2, V1 = "0::/pod/box\n", "5:cpu,cpuacct:/pod\n4:memory:/pod\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("", {}, 16, None),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 16, None),
        (V2, {"pod/box/cpu.max": "250000 100000", "pod/box/memory.max": "4096"}, 3, 4096),
        (V2, {"pod/cpu.max": "50000 100000", "memory.max": "1024", "pod/box/memory.max": "4096"}, 1, 1024),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "100"}, 16, None),
        (V1, {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2, None),
        (V1, {"memory/pod/memory.limit_in_bytes": "2048"}, 16, 2048),
    ],
)
def test_container_limits(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    assert machine.usable_cores() == cores
    assert machine.usable_memory() == (memory or psutil.virtual_memory().total)


def test_asking_about_ray_does_not_import_it():
    program = (
        "import sys; from sharded.runtime.session import *;"
        "print(ray_is_joined(), inside_ray_worker(), 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False"] * 3


def test_importing_loads_no_compiler_no_ray_and_no_worker():
    heavy = ["ray", "llvmlite", "zarr", "sharded.kernels.compiled.codegen", "sharded.runtime.device.worker"]
    script = f"import sys, sharded; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
