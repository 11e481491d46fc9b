"""The state of a trainer that uses Accelerate.

model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for step in saver.steps(ckpt.accelerate.state(accelerator), total=100_000, every=1000):
    ...
"""

from typing import Any

from accelerate import Accelerator

from .._engine import versions
from .._state import registry
from ._kinds import PlaceKind, ProgressKind
from ._prepared import Prepared
from ._progress import progress_of

__all__ = ["state"]

registry.KINDS[:0] = PlaceKind(), ProgressKind()


def state(accelerator: Accelerator, *, may_restart_epoch: bool = False) -> dict[str, Any]:
    """Returns a state of all that the accelerator has prepared or registered. Add your own keys to it.

    Call it on every rank, after prepare and before the loop. After a load, the next loop over a prepared
    loader goes on in the interrupted epoch. may_restart_epoch is as for Batches.
    """
    versions.check("accelerate")
    prepared = Prepared(accelerator)
    prepared.check()
    progress = progress_of(accelerator)
    return progress.follow(prepared, may_restart_epoch=may_restart_epoch) | {"accelerator": progress}
