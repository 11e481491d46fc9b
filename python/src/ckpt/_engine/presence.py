"""A locked file that shows this trainer to be alive to the other writers on its machine.

A host that opens a root waits for the writers of that root whose trainers have died,
because it would fence their last saves. See presence.go in the host.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import tempfile
import weakref

from .._errors import log
from .position import Position

_TRAINER_BYTE = 0


class Presence:
    def __init__(self, root_identity: str) -> None:
        self.path = ""  # if there can be no such file
        self.position = Position()
        self._release: weakref.finalize | None = None  # type: ignore[type-arg]
        try:
            folder = _private_folder()
            descriptor, unlocked = tempfile.mkstemp(prefix="new-", dir=folder)
            self._release = weakref.finalize(self, os.close, descriptor)
            # Before the lock. The mapping has a descriptor of its own, whose closing also drops that.
            self.position = Position(descriptor)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _TRAINER_BYTE)
            # It gets its name only once it is held, or it would be swept as stale.
            root = hashlib.sha256(os.fsencode(root_identity)).hexdigest()[:32]
            path = os.path.join(folder, f"{root}.{os.path.basename(unlocked)}")
            os.rename(unlocked, path)
            self.path = path
        except OSError as error:
            log.warning("a restart on this host will not wait for this trainer's last save: %s", error)

    def remove(self) -> None:
        """Is for when the host has finished. It removes the file itself, unless it is killed."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        self.position.close()
        if self._release:
            self._release()


def _private_folder() -> str:
    # Not TMPDIR, which schedulers change from one start of a job to the next.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = os.path.join(parent, f"ckpt-writers-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    return folder
