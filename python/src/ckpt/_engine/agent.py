"""The long-lived ckpt process that does a Saver's or Reader's work, and the calls to it."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import threading
import weakref
from collections.abc import Iterator

from .._arrays.memory import Memory
from .._errors import Error, UsageError, from_failure, log
from .._types import Message, Progress
from .events import EventPipe
from .presence import Presence

_PROTOCOL_VERSION = 3
_FRAME_HEADER = struct.Struct("<II")  # the lengths of the JSON message and of the body
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Agent:
    """Take a turn() around each series of calls.

    The agent ends when this object is closed or collected, or this process ends. It
    first finishes the saves that it was handed.
    """

    def __init__(
        self,
        binary: str,
        progress: Progress | None,
        presence: Presence | None = None,
        events: EventPipe | None = None,
        *,
        owner: str = "Saver",
    ) -> None:
        self._owner = owner  # as errors name it
        self.is_inherited = False  # by a forked child
        self.presence = presence
        self._events = events
        self._progress = progress
        self._last_id = self._last_answered = 0
        self._lock = threading.RLock()
        self._in_turn = False
        self._reserving: threading.Thread | None = None
        self._unusable: Error | None = None
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout says
        with theirs, contextlib.ExitStack() as stack:
            if events:
                stack.callback(events.hand_over)
            # A session of its own keeps it clear of signals to the trainer's group.
            self.process = subprocess.Popen(
                [binary, "agent"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=[events.descriptor] if events else [],
            )
        self._end = weakref.finalize(self, _end, self._socket, self.process)
        self.memory = Memory(self._receive_greeting(binary))
        _agents.add(self)

    def _receive_greeting(self, binary: str) -> int:
        version, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if version != bytes([_PROTOCOL_VERSION]) or not descriptors:
            for descriptor in descriptors:
                os.close(descriptor)
            self._end()
            raise Error(f"{binary} did not start as an agent: it must be of the same release as this package")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other threads out, so that no two calls use the memory at once."""
        self._check_usable()
        with self._lock:
            if self._in_turn:
                raise UsageError(
                    f"a {self._owner} was called from within one of its own calls, as by a signal handler"
                )
            self._in_turn = True
            try:
                self._wait_for_reserve()
                yield
            finally:
                self._in_turn = False

    def call(self, op: str, body: bytes = b"", **fields: object) -> Message:
        """Returns the reply, with its bytes under "body", or raises its failure."""
        return check(self.receive(self.send(op, body, **fields)))

    def send(self, op: str, body: bytes = b"", **fields: object) -> int:
        """Returns the ID that the reply will have."""
        self._check_usable()
        self._last_id += 1
        message = {"id": self._last_id, "op": op, "progress": self._progress is not None} | fields
        text = json.dumps(message, separators=(",", ":"), allow_nan=False).encode()
        with self._within_frame():
            self._socket.sendall(_FRAME_HEADER.pack(len(text), len(body)) + text + body, _NO_SIGPIPE)
        return self._last_id

    def receive(self, wanted: int) -> Message:
        """Waits for a reply. After a KeyboardInterrupt here, later calls still work."""
        while True:
            message = self._receive_frame()
            if message["id"] == wanted:
                self._last_answered = wanted
                return message
            if "warning" in message:
                log.warning("%s", message["warning"])
            elif "progress" in message:
                self._report_progress(*message["progress"])
            for failure in (message.get("earlier"), message.get("failure")):
                if failure:
                    log.warning("in a call that was interrupted: %s", failure["message"])

    def _receive_frame(self) -> Message:
        with contextlib.suppress(ConnectionError):
            self._socket.recv(1, socket.MSG_PEEK)  # the long wait, which takes nothing
        with self._within_frame():
            text_size, body_size = _FRAME_HEADER.unpack(self._receive_bytes(_FRAME_HEADER.size))
            message: Message = json.loads(self._receive_bytes(text_size))
            message["body"] = self._receive_bytes(body_size)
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
        """Any exception here leaves part of a frame behind, and so ends the connection."""
        try:
            yield
        except ConnectionError as error:
            self._end()
            self._unusable = Error(
                f"the ckpt agent has died with status {self.process.returncode}; "
                "a save that had not been committed is lost"
            )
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
        self.memory.map(self.call("memory", size=size).get("size", 0))
        return self.memory

    def reserve_memory(self, size: int, device: object | None) -> None:
        """Gets memory ready on another thread, so that the next save need only copy."""

        def reserve() -> None:
            with contextlib.suppress(Error, OSError):  # the save will meet the same trouble
                self.memory.map(self.call("reserve", size=size, progress=False).get("size", 0))
                self.memory.pin(device)

        if size > self.memory.size or device is not None:
            self._reserving = threading.Thread(target=reserve, name="ckpt-reserve", daemon=True)
            self._reserving.start()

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
        """Hangs up without waiting. The agent still finishes the saves that it was handed."""
        self._unusable = self._unusable or Error(f"the {self._owner} cannot be used any more: {reason}")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Waits for the agent to exit, and frees the memory."""
        self._wait_for_reserve()
        self._unusable = UsageError(f"the {self._owner} is closed")
        self._end()
        self.memory.close()
        if self.presence:
            self.presence.remove()
        if self._events:
            self._events.wait_for_end()

    def _forget(self) -> None:
        """Runs in a forked child, which must neither reach the agent nor keep it alive."""
        self._unusable = UsageError(f"a {self._owner} cannot be used in a forked process")
        self.is_inherited = True
        self._end.detach()
        self._socket.close()
        self.process.returncode = 0  # not this process's to wait for
        self.memory.forget()
        if self.presence:
            self.presence.close()


def check(reply: Message) -> Message:
    if "failure" in reply:
        raise from_failure(reply["failure"])
    return reply


def _end(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # also for copies in other processes
    connection.close()
    process.wait()


_agents: "weakref.WeakSet[Agent]" = weakref.WeakSet()


def _forget_agents() -> None:
    for agent in list(_agents):
        agent._forget()


os.register_at_fork(after_in_child=_forget_agents)
