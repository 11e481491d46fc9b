"""The socket to a host process, which does the engine's work, and the calls over it."""

import base64
import contextlib
import json
import os
import socket
import struct
import subprocess
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._arrays.memory import Memory
from .._errors import Error, UsageError, from_failure, log
from .._types import Message, Progress
from . import interrupts
from .late_copy import LateCopy

_PROTOCOL_VERSION = 6
_FRAME_HEADER = struct.Struct("<II")  # the lengths of the JSON text and of the body
_SLACK = 16 << 20  # bytes of shared memory that are not worth giving back
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


@dataclass(frozen=True)
class Reply:
    """The result is decoded JSON, or bytes. It may go with a failure."""

    result: Any
    failure: Error | None


class Connection:
    """The requests are those of the Go package internal/host/wire. Take a turn() around each series.

    The host is an agent that this starts from binary or, without one, the `ckpt run` above this
    process. The connection ends when it is closed or collected, or this process ends. The host
    then finishes the saves that it was handed.
    """

    def __init__(self, binary: str | None, progress: Progress | None = None, *, owner: str = "Saver") -> None:
        self._owner = owner  # as errors name it
        # The clients of parameter servers make many small calls, and survive no interruption anyway.
        self._defers_signals = owner != "client"
        self.is_inherited = False  # by a forked child
        self._progress = progress
        self._last_id = self._last_answered = 0
        self._lock = threading.RLock()
        self._sending = threading.Lock()
        self._in_turn = False
        self._reserving: threading.Thread | None = None
        self._largest_borrowed = 0
        self.late_copy: LateCopy | None = None  # the last one. A turn begins only once it has ended.
        self._device_to_pin: object | None = None
        self._unusable: Error | None = None
        self.agent: subprocess.Popen[bytes] | None
        self._socket, self.agent = _start_agent(binary) if binary else (_reach_supervisor(), None)
        self._end = weakref.finalize(self, _end, self._socket, self.agent)
        self.memory = Memory(self._receive_greeting(binary or "ckpt run"))
        _connections.add(self)

    def _receive_greeting(self, program: str) -> int:
        version, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if version != bytes([_PROTOCOL_VERSION]) or not descriptors:
            for descriptor in descriptors:
                os.close(descriptor)
            self._end()
            raise Error(f"{program} did not answer as a host: it must be of the same release as this package")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other threads out, so that no two calls use the memory at once."""
        self._check_usable()
        self._wait_for_late_copy()  # not under the lock, which the trainer may be waiting for
        with self._lock:
            if self._in_turn:
                raise UsageError(
                    f"a {self._owner} was called from within one of its own calls, as by a signal handler"
                )
            self._in_turn = True
            try:
                self._wait_for_late_copy()
                self._wait_for_reserve()
                device, self._device_to_pin = self._device_to_pin, None
                self.memory.pin(device)
                yield
            finally:
                self._in_turn = False

    def call(self, op: str, body: bytes = b"", file: int | None = None, /, **args: object) -> Any:  # noqa: ANN401
        """Returns the result, or raises the failure."""
        return check(self.receive(self.send(op, body, file, **args)))

    def send(self, op: str, body: bytes = b"", file: int | None = None, /, **args: object) -> int:
        """Returns the ID that the reply will have. The host gets a copy of the descriptor file."""
        self._check_usable()
        self._last_id += 1
        self._send_frame(self._last_id, op, args, body, file)
        return self._last_id

    def tell(self, op: str, **args: object) -> None:
        """Sends a request that has no reply, and that the host takes at once. It needs no turn."""
        if self.usable:
            with contextlib.suppress(Error):  # the next call will say that the host has gone
                self._send_frame(0, op, args)

    def _send_frame(
        self, number: int, op: str, args: Message, body: bytes = b"", file: int | None = None
    ) -> None:
        head = {"id": number, "op": op, "progress": self._progress is not None and op != "reserve"}
        text = (_to_json(head) + _to_json(args)).encode()
        frame = _FRAME_HEADER.pack(len(text), len(body)) + text
        with self._within_frame(), self._sending:
            if file is not None:
                frame = frame[socket.send_fds(self._socket, [frame], [file], _NO_SIGPIPE) :]
            for part in filter(None, (frame, body)):
                self._socket.sendall(part, _NO_SIGPIPE)

    def receive(self, wanted: int, *, quietly: bool = False) -> Reply:
        """Waits for a reply. After a KeyboardInterrupt here, later calls still work."""
        while True:
            message = self._receive_frame()
            result, failure = message.get("result"), message.get("failure")
            if message["id"] == wanted:
                self._last_answered = wanted
                return Reply(result, failure and from_failure(failure))
            if "warning" in message:
                log.warning("%s", message["warning"])
            elif "progress" in message:
                self._report_progress(*message["progress"])
            for unheard in filter(None, (isinstance(result, dict) and result.get("earlier"), failure)):
                if not quietly:
                    log.warning("in a call that was interrupted: %s", unheard["message"])

    def _receive_frame(self) -> Message:
        with contextlib.suppress(ConnectionError):
            self._socket.recv(1, socket.MSG_PEEK)  # the long wait, which takes nothing
        with self._within_frame():
            text_size, body_size = _FRAME_HEADER.unpack(self._receive_bytes(_FRAME_HEADER.size))
            message: Message = json.loads(self._receive_bytes(text_size))
            if body_size:
                message["result"] = self._receive_bytes(body_size)
            return message

    def _receive_bytes(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if count == 0:
                raise ConnectionResetError
            rest = rest[count:]
        return data

    @contextlib.contextmanager
    def _within_frame(self) -> Iterator[None]:
        """Any exception here leaves part of a frame behind, and so ends the connection. Signals wait."""
        with (
            interrupts.deferred(may_hang=True) if self._defers_signals else contextlib.nullcontext(),
            self._ending_on_failure(),
        ):
            yield

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError as error:
            self._end()
            death = "ckpt run has gone"
            if self.agent:
                death = f"the ckpt agent has died with status {self.agent.returncode}"
            self._unusable = Error(f"{death}; a save that had not been committed is lost")
            raise self._unusable from error
        except BaseException:
            self.abandon("a call was interrupted in mid-message")
            raise

    def _report_progress(self, done: int, total: int) -> None:
        try:
            if self._progress:
                self._progress(done, total)
        except Exception:  # noqa: BLE001 (it must not cost the save)
            log.exception("the progress callback failed")

    def borrow_memory(self, size: int) -> Memory:
        """Returns the memory, of at least size bytes, once no save is reading it."""
        self.call("borrow", size=size)
        self.memory.map(size)
        self._largest_borrowed = max(self._largest_borrowed, size)
        return self.memory

    def reserve_memory(self, size: int, padded_size: int, device: object | None) -> None:
        """Gets memory ready on another thread, so that the next save need only copy.

        It gives back what only a load has needed. That thread makes no call to CUDA. The memory
        is pinned at the start of the next turn.
        """
        padded_size = max(padded_size, self._largest_borrowed)

        def reserve() -> None:
            with contextlib.suppress(Error):  # the save will meet the same trouble
                if self.call("reserve", size=padded_size)["size"]:  # not while a save is reading it
                    self.memory.map(padded_size)

        self._device_to_pin = device
        # Padding alone is only a guess, and no reason to grow.
        if size > self.memory.size or self.memory.size > padded_size + _SLACK:
            self.memory.unmap()
            self._reserving = threading.Thread(target=reserve, name="ckpt-reserve", daemon=True)
            self._reserving.start()

    @property
    def is_ready_to_pin(self) -> bool:
        return self._device_to_pin is not None and not (self._reserving and self._reserving.is_alive())

    def free_memory(self) -> None:
        self.memory.unmap()
        self.call("reserve", size=0)

    def _wait_for_late_copy(self) -> None:
        if self.late_copy:
            self.late_copy.wait()

    def _wait_for_reserve(self) -> None:
        if self._reserving:
            self._reserving.join()
            self._reserving = None

    @property
    def usable(self) -> bool:
        return self._unusable is None

    @property
    def is_answered(self) -> bool:
        """Whether the last request has had its reply."""
        return self._last_answered == self._last_id

    def _check_usable(self) -> None:
        if self._unusable:
            raise type(self._unusable)(*self._unusable.args)

    def abandon(self, reason: str) -> None:
        """Hangs up without waiting. The host still finishes the saves that it was handed."""
        self._unusable = self._unusable or Error(f"the {self._owner} cannot be used any more: {reason}")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        """Is close for a connection that has no save to finish, and may be stuck in a request."""
        if self.agent:
            self.agent.kill()
        self.abandon("it was given up")
        self.close()

    def close(self) -> None:
        """Waits until the host has finished, and frees the memory."""
        self._wait_for_late_copy()
        self._wait_for_reserve()
        self._unusable = UsageError(f"the {self._owner} is closed")
        self._end()
        self.memory.close()

    def forget(self) -> None:
        """Runs in a forked child, which must neither reach the host nor keep the connection alive."""
        self._unusable = UsageError(f"a {self._owner} cannot be used in a forked process")
        self.is_inherited, self.late_copy = True, None
        self._end.detach()
        self._socket.close()
        if self.agent:
            self.agent.returncode = 0  # not this process's to wait for
        self.memory.forget()


def check(reply: Reply) -> Any:  # noqa: ANN401
    if reply.failure:
        raise reply.failure
    return reply.result


def encode_path(path: str | os.PathLike[str]) -> str:
    """A path need not be valid text."""
    return base64.b64encode(os.fsencode(path)).decode()


_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _start_agent(binary: str) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    ours, theirs = socket.socketpair()
    ours.settimeout(None)  # whatever socket.setdefaulttimeout says
    with theirs:
        # A session of its own keeps it clear of signals to the trainer's group.
        agent = subprocess.Popen(
            [binary, "agent"], stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
        )
    return ours, agent


def _reach_supervisor() -> socket.socket:
    ours = socket.socket(socket.AF_UNIX)
    ours.settimeout(None)
    try:
        ours.connect(os.path.join(os.environ["CKPT_RUN"], "socket"))
    except OSError as error:
        ours.close()
        raise Error(f"cannot reach the ckpt run that CKPT_RUN names: {error}") from error
    return ours


def _end(ours: socket.socket, agent: "subprocess.Popen[bytes] | None") -> None:
    with ours, contextlib.suppress(OSError):
        # Unlike closing, this also ends the copies in other processes.
        ours.shutdown(socket.SHUT_RDWR if agent else socket.SHUT_WR)
        while not agent and ours.recv(4096):  # ckpt run hangs up once it has finished
            pass
    if agent:
        agent.wait()


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _forget_connections() -> None:
    for connection in list(_connections):
        connection.forget()


os.register_at_fork(after_in_child=_forget_connections)
