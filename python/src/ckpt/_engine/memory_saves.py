"""The trainer's side of saves to the host's memory."""

import contextlib
import enum
import ipaddress
import os
import socket
from dataclasses import dataclass

from .._types import MemorySaves
from .connection import Connection


class Destination(enum.Enum):
    STORE = ""
    MEMORY = "memory"
    # The host reads one copy of the state for both.
    BOTH = "both"


@dataclass(frozen=True)
class MemoryStatus:
    counts: MemorySaves
    # A save would now have to wait.
    is_busy: bool
    # The last save is not finite, and no durable one has followed.
    has_diverged: bool
    # The ranks must all skip a save, or none.
    needs_lockstep: bool

    @property
    def may_skip_alone(self) -> bool:
        """Is for a rank that cannot ask the others."""
        return self.is_busy and not self.needs_lockstep


def ask(host: Connection, *, wait: bool = False, skip: bool = False, free: bool = False) -> MemoryStatus:
    """The options are those of the request AskMemory."""
    with host.turn():
        reply = host.call("memory", wait=wait, skip=skip, free=free)
    step = reply["step"] if reply["saved"] else None
    counts = MemorySaves(reply["saved"], reply["skipped"], reply["failed"], step)
    return MemoryStatus(counts, reply["busy"], reply["diverged"], reply["lockstep"])


def own_address() -> str:
    """Returns where the other hosts can reach this one, or "" to let the host go by its name."""
    if address := os.environ.get("CKPT_MEMORY_ADDRESS", "").strip():
        return address.strip("[]")
    leader = os.environ.get("MASTER_ADDR", "").strip("[]")
    if not leader:
        return ""
    with contextlib.suppress(OSError, ValueError):
        family, kind, _, _, destination = socket.getaddrinfo(leader, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(destination)  # it only looks up the route, and sends nothing
            address = str(probe.getsockname()[0])
        # On Debian the leader's own name is a loopback address, which the other hosts could not use.
        is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE", "")
        if not ipaddress.ip_address(address).is_loopback or is_one_host or leader in ("localhost", address):
            return address
    return ""
