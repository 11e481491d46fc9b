"""Keeps a run that stopped early stopped."""

from collections.abc import Iterable

from ..._errors import log


def suspects(callbacks: Iterable[object]) -> list[str]:
    """Names the callbacks that may have stopped the run, if the framework's own stopper has not."""
    libraries = ("ckpt", "lightning", "transformers")
    return [type(c).__name__ for c in callbacks if type(c).__module__.partition(".")[0] not in libraries]


def stays_stopped(stopped_by: list[str] | None, callbacks: Iterable[object], step: int) -> bool:
    """A script that no longer has the callback that stopped it has chosen to train on."""
    if stopped_by is None or not {type(callback).__name__ for callback in callbacks}.issuperset(stopped_by):
        return False
    advice = f"remove the callback that stopped it ({' or '.join(stopped_by)})" if stopped_by else "roll back"
    log.warning("the run stopped early at step %d, and stays stopped; to train on, %s", step, advice)
    return True
