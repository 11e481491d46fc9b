"""This process's place among those that save together."""

import sys

from .._errors import UsageError
from .._types import Ranks
from .command import Command


def find_ranks(command: Command) -> Ranks:
    """Goes by torch.distributed if that is initialized, and else by the launcher."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return Ranks.from_torch()
    return detect(command)


def detect(command: Command) -> Ranks:
    """Asks the binary, so that the rules for each launcher exist once."""
    role = command.run("role", [])
    if problem := role.get("launch_error"):
        raise UsageError(f"{problem}; or pass ranks=ckpt.Ranks.from_torch()")
    return Ranks(role["rank"], role["world_size"], role["launch"])


def supervised(command: Command, ranks: Ranks | None, rank: int, world_size: int) -> Ranks:
    """Returns the ranks of `ckpt run`, unless the trainer below it counts them differently."""
    trainers = ranks.world_size if ranks else command.run("role", [])["world_size"]
    if trainers not in (1, world_size):
        raise UsageError(
            f"ckpt run has {world_size} rank(s), but the trainer has {trainers}: start one ckpt run "
            "for each rank, or pass ranks=ckpt.Ranks() and save from one process"
        )
    return Ranks(rank, world_size, "supervised")
