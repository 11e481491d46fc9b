"""Local folders for checkpoints on their way to or from a store."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path


class Scratch:
    """A new folder, locked while in use so that those of dead processes can be told apart."""

    def __init__(self, parent: Path, *, initial: str = ".") -> None:
        """initial starts the name, so that whatever lists parent passes over the folder."""
        # Locks need not reach across a shared filesystem, so each host sweeps only its own.
        prefix = f"ckpt-scratch-{socket.gethostname()}@"
        parent.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(parent):
            if name[1:].startswith(prefix):
                _remove_if_abandoned(parent / name)
        self._folder = Path(tempfile.mkdtemp(prefix=initial + prefix, dir=parent))
        self.files = self._folder / "files"
        self.files.mkdir()
        self.lock = os.open(self._folder / "unlocked", os.O_RDWR | os.O_CREAT)
        # The file gets its name only once it is held. Without locks, the folder is never swept.
        with contextlib.suppress(OSError):
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rename(self._folder / "unlocked", self._folder / "lock")

    def remove(self) -> None:
        shutil.rmtree(self.files, ignore_errors=True)
        os.close(self.lock)
        shutil.rmtree(self._folder, ignore_errors=True)

    def keep(self) -> None:
        """Leaves the folder for the user. No sweep will take it."""
        (self._folder / "lock").unlink(missing_ok=True)
        os.close(self.lock)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), open(folder / "lock", "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
