"""Crash-safe training checkpoints, through the ckpt command.

with ckpt.Store("runs/exp1", keep=ckpt.Keep(last=3)) as store:
    with store.restore() as found:
        step = found.step if found else 0
        if found:
            load(found.directory / "model.pt")
    ...
    with store.save(step=step) as directory:
        dump(directory / "model.pt")
"""

from ._command import CorruptError, Error, FencedError, NoCheckpointError, UsageError
from ._ranks import Ranks
from ._store import Store
from ._types import Checkpoint, Keep, Restored

__all__ = [
    "Checkpoint",
    "CorruptError",
    "Error",
    "FencedError",
    "Keep",
    "NoCheckpointError",
    "Ranks",
    "Restored",
    "Store",
    "UsageError",
]
