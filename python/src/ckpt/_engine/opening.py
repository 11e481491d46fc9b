"""The ways to open a root."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator

from .._types import Event, Message, Progress, Ranks
from .agent import Agent
from .command import Command
from .events import EventPipe
from .presence import Presence
from .roots import identity
from .session import Session

# Each meeting of ranks in a root needs a launch ID of its own.
_launches: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def new_launch(root: str, ranks: Ranks) -> str:
    """Returns the same on all ranks, as long as they call it equally often."""
    return ranks.launch and f"{ranks.launch}.{next(_launches[identity(root)])}"


def open_writer(
    command: Command,
    root: str,
    ranks: Ranks,
    options: Message,
    *,
    allow_pickle: bool = False,
    progress: Progress | None = None,
    events: Callable[[Event], object] | None = None,
) -> Session:
    """Fences every earlier writer. options are those of the host's request to open."""
    presence, pipe = Presence(identity(root)), EventPipe(events) if events else None
    writer = options | {
        "rank": ranks.rank,
        "world_size": ranks.world_size,
        "presence": presence.path,
        "event_pipe": pipe and pipe.descriptor,
    }
    agent = Agent(command.binary, progress, presence, pipe)
    try:
        opened = agent.call("open", open={"root": root, "writer": writer})
    except BaseException:
        agent.process.kill()  # it may be waiting for other ranks, and has no save to lose
        agent.close()
        raise
    session = Session(agent, root, ranks, allow_pickle=allow_pickle)
    session.metrics_address = opened.get("metrics_address")
    return session


@contextlib.contextmanager
def open_reader(
    command: Command, root: str, *, allow_pickle: bool, progress: Progress | None
) -> Iterator[Session]:
    """Fences nobody. The session can only load and watch."""
    agent = Agent(command.binary, progress)
    try:
        agent.call("open", open={"root": root})
        yield Session(agent, root, Ranks(), allow_pickle=allow_pickle)
    finally:
        agent.process.kill()  # it has nothing to finish
        agent.close()
