"""The ways to open a root."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from datetime import timedelta

from .._errors import UsageError
from .._types import Event, Keep, Message, Progress, Ranks
from . import versions
from .command import Command
from .connection import Connection, encode_path
from .events import EventPipe
from .presence import Presence
from .roots import identity, is_supervised
from .session import Session

# Each meeting of ranks in a root needs a launch ID of its own.
_launches: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def new_launch(root: str, ranks: Ranks) -> str:
    """Returns the same on all ranks, as long as they call it equally often."""
    return ranks.launch and f"{ranks.launch}.{next(_launches[identity(root)])}"


def keep_rules(keep: Keep | None) -> dict[str, str]:
    """Spells the rules as text. The host parses and judges them."""
    if not isinstance(keep, Keep | None):
        raise UsageError(f"keep must be a Keep, such as ckpt.Keep(last=3), not {keep!r}")
    rules = {name: str(value) for name, value in vars(keep or Keep()).items() if value is not None}
    if keep and keep.within is not None:
        if not isinstance(keep.within, timedelta):
            raise UsageError(f"keep.within must be a datetime.timedelta, not {keep.within!r}")
        rules["within"] = f"{keep.within.total_seconds():f}s"
    return rules


def check_keep(command: Command, rules: dict[str, str]) -> None:
    """Is for a writer that opens its root only at its first save."""
    if rules:
        with contextlib.closing(Connection(command.binary)) as host:
            host.call("check_keep", keep=rules)


def open_writer(
    command: Command,
    root: str,
    ranks: Ranks,
    options: Message,
    *,
    owner: str = "Saver",
    allow_pickle: bool = False,
    progress: Progress | None = None,
    events: Callable[[Event], object] | None = None,
) -> Session:
    """Fences every earlier writer. options are further arguments of the request open_writer."""
    if owner == "Saver":  # a Store saves files, whatever has written them
        versions.check("torch")
    supervised = is_supervised(root)
    host = Connection(None if supervised else command.binary, progress, owner=owner)
    session = Session(host, root, ranks, allow_pickle=allow_pickle)
    try:
        presence = Presence(identity(root))
        session.after_close.append(presence.remove)
        session.position = presence.position
        args = options | {
            "root": encode_path(os.environ["CKPT_ROOT"] if supervised else root),
            "rank": ranks.rank,
            "world_size": ranks.world_size,
            "presence": encode_path(presence.path),
        }
        if events:
            pipe = EventPipe(events)
            session.after_close.append(pipe.wait_for_end)
            with pipe.handing_over() as descriptor:
                opened = host.call("open_writer", b"", descriptor, **args)
        else:
            opened = host.call("open_writer", **args)
    except BaseException:
        host.kill()  # it may be waiting for other ranks
        session.close()
        raise
    session.metrics_address = opened.get("metrics_address")
    return session


def open_reader(
    command: Command,
    root: str,
    *,
    allow_pickle: bool,
    progress: Progress | None,
    ranks: Ranks | None = None,
    timeout: float | None = None,
) -> Session:
    """Fences nobody. The session can only load and watch. With several ranks, it loads once."""
    ranks = ranks or Ranks()
    place = {"rank": ranks.rank, "world_size": ranks.world_size, "launch": new_launch(root, ranks)}
    host = Connection(command.binary, progress, owner="Reader")
    try:
        host.call("open_reader", root=encode_path(root), timeout=timeout, **place)
    except BaseException:
        host.kill()
        raise
    return Session(host, root, ranks, allow_pickle=allow_pickle)


def attach(root: str, ranks: Ranks) -> Session:
    """Fences nobody. The session can only save folders, through the Saver of `ckpt run`."""
    host = Connection(None, owner="Store")
    host.call("attach")
    return Session(host, root, ranks)
