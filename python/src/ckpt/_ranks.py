"""This process's place among those that save together."""

import importlib
import uuid
from dataclasses import dataclass

from ._command import Command, UsageError


@dataclass(frozen=True)
class Ranks:
    """Ranks() is a process that saves alone, whatever launched it.

    launch must be the same on all ranks and new on every restart.
    """

    rank: int = 0
    world_size: int = 1
    launch: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank {self.rank} is outside a world of {self.world_size}")
        if self.world_size > 1 and not self.launch:
            raise UsageError(f"{self.world_size} ranks need a launch ID")

    @classmethod
    def from_torch(cls) -> "Ranks":
        """Agrees on a new launch ID over torch.distributed's default group.

        Every rank must call it, after init_process_group. It works under any launcher.
        """
        dist = importlib.import_module("torch.distributed")
        launch = [uuid.uuid4().hex]
        dist.broadcast_object_list(launch, src=0)
        return cls(dist.get_rank(), dist.get_world_size(), launch[0])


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
