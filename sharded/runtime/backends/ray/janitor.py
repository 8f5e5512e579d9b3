"""A script that clears up after an embedded Ray once its driver closes it or dies: FOLDER PID...

Left alone, the raylet's agents outlive a killed driver by a minute, and its logs stay for good.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))  # these never signal a process that reuses the id
    sys.stdin.readline()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
