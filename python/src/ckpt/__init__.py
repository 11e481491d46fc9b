"""Crash-safe training checkpoints.

state = {"model": model, "optimizer": optimizer}
with ckpt.Saver("runs/exp1", keep=ckpt.Keep(last=3)) as saver:
    for step in saver.steps(state, total=100_000, every=1000):  # resumes
        train(step)

Reader loads without disturbing the trainer. Store commits files that you write yourself.
"""

from ._engine import loader_workers as _loader_workers
from ._errors import (
    CorruptError,
    DivergedError,
    Error,
    FencedError,
    IncompatibleError,
    NoCheckpointError,
    Stopped,
    UsageError,
)
from ._operate import RolledBack, Run, copy, remove, rollback, status
from ._reader import Reader
from ._saver import Saver
from ._state.data.batches import Batches
from ._state.replicated import Replicated
from ._steps import Steps
from ._store import Store
from ._types import Checkpoint, Event, Exported, Keep, Lag, Loaded, MemorySaves, Origin, Ranks, Restored

# Now, since a loader may start its workers before there is a Saver.
_loader_workers.shield()

__all__ = [
    "Batches",
    "Checkpoint",
    "CorruptError",
    "DivergedError",
    "Error",
    "Event",
    "Exported",
    "FencedError",
    "IncompatibleError",
    "Keep",
    "Lag",
    "Loaded",
    "MemorySaves",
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
