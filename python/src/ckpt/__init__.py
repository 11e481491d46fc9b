"""Crash-safe training checkpoints.

state = {"model": model, "optimizer": optimizer}
with ckpt.Saver("runs/exp1", keep=ckpt.Keep(last=3)) as saver:
    for step in saver.steps(state, total=100_000, every=1000):  # resumes
        train(step)

Reader loads without disturbing the trainer. Store commits files that you write yourself.
"""

from ._command import CorruptError, Error, FencedError, NoCheckpointError, UsageError
from ._errors import IncompatibleError, Stopped
from ._events import Event
from ._lag import Lag
from ._objects import Replicated
from ._operate import RolledBack, Run, copy, remove, rollback, status
from ._ranks import Ranks
from ._reader import Reader
from ._saver import Saver
from ._steps import Steps
from ._store import Store
from ._types import Checkpoint, Exported, Keep, Origin, Restored

__all__ = [
    "Checkpoint",
    "CorruptError",
    "Error",
    "Event",
    "Exported",
    "FencedError",
    "IncompatibleError",
    "Keep",
    "Lag",
    "NoCheckpointError",
    "Origin",
    "Ranks",
    "Reader",
    "Replicated",
    "Restored",
    "RolledBack",
    "Run",
    "Saver",
    "Steps",
    "Stopped",
    "Store",
    "UsageError",
    "copy",
    "remove",
    "rollback",
    "status",
]
