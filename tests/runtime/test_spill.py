import os
import socket
import stat

from sharded.runtime.spill import PREFIX, SpillFolder


def test_a_sweep_takes_only_this_hosts_abandoned_folders(tmp_path):
    live = SpillFolder(str(tmp_path))
    assert stat.S_IMODE(os.stat(live.path()).st_mode) == 0o700
    spared = [f"{PREFIX}a@not-{socket.gethostname()}", "data"]
    for name in [f"{PREFIX}b@{socket.gethostname()}", *spared]:
        (tmp_path / name).mkdir()
    SpillFolder(str(tmp_path)).sweep_abandoned()
    assert set(os.listdir(tmp_path)) == {os.path.basename(live.path()), *spared}
    live.remove()
    assert set(os.listdir(tmp_path)) == set(spared)
