"""Makes the ranks' Readers, which know nothing of each other, load one checkpoint."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._engine.load import Candidate, Staged
from .._errors import CorruptError, NoCheckpointError, UsageError, from_failure, log, to_failure
from .._reader import Reader, reading, select
from .._types import Checkpoint, Number

Stage = Callable[[Candidate], Staged]


def load_together(
    reader: Reader, stage: Stage, number: Number | None, group: dist.ProcessGroup | None, world_size: int
) -> Checkpoint:
    """Loads on all ranks or on none. Without a number it falls back past damage that any rank meets."""
    if dist.get_world_size(group) != world_size:
        raise UsageError("pass StorageReader the process_group that dcp.load has")
    if number == "latest":
        number = None
    if isinstance(number, str):
        selector = number
        return _load_number(reader, stage, _ask_first_rank(group, lambda: select(reader, selector)), group)
    if number is not None:
        return _load_number(reader, stage, number, group)
    damage: list[CorruptError] = []
    tried: set[int] = set()
    # Listed anew each time, since the trainer may prune a checkpoint under its readers.
    while untried := _list_numbers(reader, group) - tried:
        tried.add(max(untried))
        try:
            return _load_number(reader, stage, max(untried), group)
        except CorruptError as error:
            log.warning("skipping a damaged checkpoint: %s", error)
            damage.append(error)
        except NoCheckpointError:
            continue
    raise damage[0] if damage else NoCheckpointError(f"no checkpoint in {reader.root}")


def _list_numbers(reader: Reader, group: dist.ProcessGroup | None) -> set[int]:
    return set(
        _ask_first_rank(group, lambda: [c.number for c in reader.list() if not (c.abandoned or c.diverged)])
    )


def _ask_first_rank(group: dist.ProcessGroup | None, ask: Callable[[], object]) -> Any:  # noqa: ANN401
    answer = failure = None
    try:
        if dist.get_rank(group) == 0:
            answer = ask()
    except Exception as error:  # noqa: BLE001 (raised on all ranks by the vote)
        failure = error
    return _vote(group, failure, answer)


def _load_number(reader: Reader, stage: Stage, number: int, group: dist.ProcessGroup | None) -> Checkpoint:
    """Each rank votes exactly once: when it has staged, or else when it has failed."""
    has_voted = False
    vetoed: Exception | None = None

    def stage_and_vote(candidate: Candidate) -> Staged:
        nonlocal has_voted, vetoed
        staged = stage(candidate)
        has_voted = True
        try:
            _vote(group, None)
        except Exception as error:
            vetoed = error
            raise
        return staged

    try:
        with reading(reader) as session:
            found = session.load(stage_and_vote, number)
        assert found
        return found
    except Exception as error:  # noqa: BLE001 (it or the veto is raised below)
        if not has_voted:
            _vote(group, error)
        # The agent takes no other rank's word for damage, so its error would be of another kind.
        raise vetoed or error from None


def _vote(group: dist.ProcessGroup | None, failure: Exception | None, value: object = None) -> Any:  # noqa: ANN401
    """Returns rank 0's value, or raises the same failure on all ranks."""
    kinds: dict[type, str] = {CorruptError: "corrupt", NoCheckpointError: "no_checkpoint"}
    mine = None
    if failure:
        mine = to_failure(failure)
        mine["kind"] = kinds.get(type(failure), mine["kind"])
    votes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(votes, (mine, value), group)
    failures = [theirs for theirs, _ in votes if theirs]
    if failures:
        # An older checkpoint would only hide a failure that is not damage, so such a one comes first.
        raise from_failure(min(failures, key=lambda theirs: theirs["kind"] in kinds.values())) from failure
    return votes[0][1]
