import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from squall.trainers.core import locks
from squall.trainers.core.errors import InputError

DIE_ON_ANOTHER_NODE = """
import fcntl, os, pathlib, socket, sys
from unittest.mock import Mock
socket.gethostname = lambda: "another-node"
fcntl.flock = Mock(side_effect=OSError(int(sys.argv[2]), "no flock"))
from squall.trainers.core import locks
locks.LEASE_SECONDS = 1.0
with locks.hold_lock(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_lock_of_a_dead_node_expires_without_flock(tmp_path, monkeypatch, code):
    path = tmp_path / locks.LOCK_FILE
    subprocess.run([sys.executable, "-c", DIE_ON_ANOTHER_NODE, path, str(code)], check=True)
    assert "another-node" in (tmp_path / f"{locks.LOCK_FILE}-lease").read_text()
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(code, os.strerror(code))))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    with (
        locks.hold_lock(path, 0),
        ThreadPoolExecutor() as pool,
        pytest.raises(InputError, match="is in use"),
    ):
        pool.submit(locks.hold_lock(path, 0).__enter__).result()
