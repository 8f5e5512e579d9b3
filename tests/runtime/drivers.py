"""Runs a program that needs a Ray of its own, in a process of its own."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

_PRELUDE = f"""
import os, signal, sys
sys.path.insert(0, {str(ROOT)!r})
import psutil, pytest
from sharded.runtime.backend import DeviceLostError
from tests.runtime.fake_worker import FakeWorker, call, submit
"""


def python(program):
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(program)]


def plain_environment(**variables):
    """The environment of a user who has set nothing for Ray."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | variables


def succeed(program, run=subprocess.run, quietly=True, **options):
    """Runs a program, which must end well and, if `quietly`, write nothing to the terminal."""
    finished = run(python(program), capture_output=True, text=True, timeout=180, **options)
    assert finished.returncode == 0, finished.stderr
    assert not quietly or finished.stdout + finished.stderr == "", finished.stderr


def survivors(processes, seconds=30):
    """Those that have not ended after a generous wait."""

    def running(process):
        try:
            return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (processes := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes
