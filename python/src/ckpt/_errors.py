"""The exceptions, and their form in messages to and from the host."""

import logging
from collections.abc import Mapping

log = logging.getLogger("ckpt")


class Error(Exception):
    """An operation failed. Unreachable storage raises this class itself."""

    exit_code = 1


class UsageError(Error):
    """An argument was refused."""

    exit_code = 2


class NoCheckpointError(Error):
    """The store answered, and holds no such checkpoint."""

    exit_code = 3


class CorruptError(Error):
    """Every checkpoint that could have been restored is damaged."""

    exit_code = 4


class FencedError(Error):
    """A newer writer has opened the store. This job should stop."""

    exit_code = 5


class DivergedError(Error):
    """Weights or optimizer state are not finite: in a loop's save, or in all that a load could take."""

    exit_code = 8


class IncompatibleError(Error):
    """A checkpoint is intact, but does not fit the state that was to be filled."""


class InterruptedJobError(Error):
    """A parameter server or another trainer has restarted, or a barrier has timed out."""


class RefusedError(Error):
    """The parameter servers found a call invalid, and it changed nothing."""


class Stopped(SystemExit):
    """A loop got SIGTERM or SIGUSR1, and has saved. Unless it is caught, the process exits with 75."""

    def __init__(self, step: int) -> None:
        super().__init__(75)  # EX_TEMPFAIL: run me again
        self.step = step


_KINDS = {
    "usage": UsageError,
    "interrupted": InterruptedJobError,
    "refused": RefusedError,
    "fenced": FencedError,
    "incompatible": IncompatibleError,
    "corrupt": CorruptError,
    "diverged": DivergedError,
    "no_checkpoint": NoCheckpointError,
}


def from_failure(failure: Mapping[str, str]) -> Error:
    return _KINDS.get(failure["kind"], Error)(failure["message"])


def to_failure(error: BaseException) -> dict[str, str]:
    """Describes one rank's error for the others."""
    return {
        "kind": "incompatible" if isinstance(error, IncompatibleError) else "failed",
        "message": str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}",
    }
