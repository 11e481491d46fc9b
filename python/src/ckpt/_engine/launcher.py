"""This process's place among those that save together, and the `ckpt run` above it."""

import contextlib
from dataclasses import dataclass

from .. import _peers
from .._errors import Error, UsageError, from_failure
from .._types import Message, Ranks
from .command import Command
from .connection import Connection
from .roots import is_supervised


@dataclass(frozen=True)
class Supervisor:
    """What the `ckpt run` above this process says of itself."""

    ranks: Ranks
    merge: bool
    # The record of the checkpoint in $CKPT_RESUME, if there is one.
    resumed: Message | None
    # Why no folder can be restored or saved.
    refusal: Error | None


def ask_supervisor() -> Supervisor:
    with contextlib.closing(Connection(None)) as host:
        facts = host.call("attach")
    ranks = Ranks(facts["rank"], facts["world_size"], facts["launch"])
    refusal = facts["refusal"] and from_failure(facts["refusal"])
    return Supervisor(ranks, facts["merge"], facts["resumed"], refusal)


def find_ranks(command: Command, root: str) -> Ranks:
    """Goes by torch.distributed or jax.distributed if initialized, and else by `ckpt run` or the launcher."""
    if group := _peers.find_group():
        return Ranks.from_jax() if isinstance(group, _peers.JaxGroup) else Ranks.from_torch()
    if is_supervised(root):
        supervisors = ask_supervisor().ranks
        if _count_trainers(command) in (1, supervisors.world_size):
            return supervisors
    return detect(command)


def detect(command: Command) -> Ranks:
    """Asks the binary, so that the rules for each launcher exist once."""
    role = command.run("role", [])
    if problem := role.get("launch_error"):
        raise UsageError(f"{problem}; or pass ranks=ckpt.Ranks.from_torch()")
    return Ranks(role["rank"], role["world_size"], role["launch"])


def check_supervised(command: Command, ranks: Ranks | None, supervisor: Ranks) -> None:
    """Refuses a trainer that has other ranks than the `ckpt run` which is to commit its folders."""
    trainers = ranks.world_size if ranks else _count_trainers(command)
    if trainers not in (1, supervisor.world_size):
        raise UsageError(
            f"ckpt run has {supervisor.world_size} rank(s), but the trainer has {trainers}: start one "
            "ckpt run for each rank, or pass ranks=ckpt.Ranks() and save from one process"
        )


def _count_trainers(command: Command) -> int:
    return int(command.run("role", [])["world_size"])
