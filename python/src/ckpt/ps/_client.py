"""One trainer's connection to a job's parameter servers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, SupportsIndex

from .._engine import rehearsal
from .._engine.command import Command
from .._engine.connection import Connection
from .._engine.load import load
from .._engine.status import Status
from .._errors import UsageError
from .._state.restore import Restore
from .._types import Message, Ranks, State, check_number, check_positive, parse_metrics
from . import _scaling
from ._link import Link
from ._tables import Dense, Sparse

Path = str | os.PathLike[str]
Metrics = Mapping[str, SupportsFloat]


@dataclass(frozen=True)
class Resumed:
    """Where a trainer goes on from. On a first run all of it is zero or empty."""

    number: int
    step: int
    epoch: int
    metrics: Mapping[str, float]
    labels: Mapping[str, str]


class Client:
    """One trainer of the job on servers, a list of "HOST:PORT" in rank order.

    A state is as for ckpt.Saver, but each trainer's stands alone, so it holds no DTensors. It
    commits in the same checkpoints as the tables. None is a trainer with no state of its own.

    Any call may raise InterruptedJobError. Then call load on every trainer, or rejoin.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        *,
        trainer: int = 0,
        timeout: float | None = None,
        token_file: Path | None = None,
        tls: bool = False,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        allow_pickle: bool = False,
        binary: Path | None = None,
    ) -> None:
        check_positive(timeout=timeout)
        if rehearsal.is_on():
            raise UsageError(
                "a client of parameter servers cannot be rehearsed: it would train the real tables"
            )
        files = {"token_file": token_file, "ca": tls_ca, "cert": tls_cert, "key": tls_key}
        job: Message = {name: os.fspath(path) for name, path in files.items() if path is not None}
        job |= {"servers": servers.split(",") if isinstance(servers, str) else list(servers), "tls": tls}
        self._allow_pickle = allow_pickle
        self._is_stateful = False
        self._host = Connection(Command(binary).binary, owner="client")
        self._link = Link(self._host)
        try:
            self._link.call("ps.dial", job=job, trainer=trainer, timeout=timeout)
        except BaseException:
            self._host.close()
            raise

    def __enter__(self) -> "Client":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif not self._host.is_inherited:
            self._host.close()  # the servers finish a save by themselves

    def sparse(self, name: str) -> Sparse:
        return Sparse(self._link, name)

    def dense(self, name: str) -> Dense:
        return Dense(self._link, name)

    def load(self, state: State | None, *, number: int | None = None, generators: bool = True) -> Resumed:
        """Takes the whole job back to the newest checkpoint that verifies. All trainers call it.

        If there is none, the state goes back to what it was when this client first got it.
        """
        check_number(number)
        return self._resume("ps.load", {"number": number}, state, generators)

    def rejoin(self, state: State | None, *, generators: bool = True) -> Resumed:
        """Resumes from this trainer's last report or save, with no rollback. No table may be sync."""
        return self._resume("ps.rejoin", {}, state, generators)

    def end_step(self, state: State | None, *, step: SupportsIndex, epoch: SupportsIndex = 0) -> None:
        """Waits for every trainer, and then sync tables apply the step's pushes.

        The state is read only if the servers are waiting to save, as on SIGTERM.
        """
        self._arrive("ps.end_step", state, Status(step, epoch))

    def report(self, state: State | None, *, step: SupportsIndex, epoch: SupportsIndex = 0) -> None:
        """Hands the servers the state for rejoin and for later checkpoints. It waits for no trainer."""
        self._arrive("ps.report", state, Status(step, epoch))

    def save(
        self,
        state: State | None,
        *,
        step: SupportsIndex,
        epoch: SupportsIndex = 0,
        metrics: Metrics | None = None,
        labels: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> int | None:
        """Ends a step, commits the tables and all trainers' states, and returns the number.

        All trainers call it. With background it returns None once all that is captured, and a
        failure is raised by wait, by close, or by the next save in place of saving.
        """
        return self._arrive("ps.save", state, Status(step, epoch, metrics, labels), background=background)

    def finish(self, state: State | None, *, step: SupportsIndex, epoch: SupportsIndex = 0) -> None:
        """Leaves all later barriers and saves. After rejoin it also commits a checkpoint."""
        self._arrive("ps.finish", state, Status(step, epoch))

    def barrier(self) -> None:
        """Like end_step, at a point that the trainer could not resume from."""
        self._link.call("ps.barrier")

    def export(self, *tables: str, delta: bool = False) -> int:
        """Commits the named tables, or all, as one version for serving, and returns its number."""
        return int(self._link.call("ps.export", tables=tables, delta=delta))

    def wait(self) -> None:
        """Waits for a save in the background, and raises its failure."""
        self._link.call("wait")

    def close(self) -> None:
        """Like wait, and then frees the agent. The servers go on. It may be called again."""
        if self._host.is_inherited:
            return
        try:
            if self._host.usable:
                self.wait()
        finally:
            self._host.close()

    def _track(self, state: State | None) -> None:
        is_stateful = state is not None
        if is_stateful != self._is_stateful:
            self._link.call_with_state("ps.track", state, self._allow_pickle, stateful=is_stateful)
            self._is_stateful = is_stateful

    def _arrive(self, op: str, state: State | None, status: Status, **fields: object) -> int | None:
        _scaling.check_nothing_is_held(self._link)
        with self._link.turn():
            self._track(state)
            number: int | None = self._link.call_with_state(
                op, state, self._allow_pickle, status=status.message(), **fields
            )
        return number

    def _resume(self, op: str, args: Message, state: State | None, generators: bool) -> Resumed:
        _scaling.drop_held(self._link)
        with self._link.turn():
            self._track(state)
            if state is None:
                record = self._host.call(op, **args)["checkpoint"]
            else:
                restore = Restore(state, Ranks(), generators, self._link.history)
                record = load(self._host, op, args, restore.stage, allow_pickle=self._allow_pickle)
        status = record["status"]
        labels = status.get("labels", {})
        return Resumed(record["number"], status["step"], status["epoch"], parse_metrics(status), labels)
