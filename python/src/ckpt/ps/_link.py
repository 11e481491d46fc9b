"""A client's calls to its host."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from .._engine.connection import Connection
from .._errors import to_failure
from .._state.encode import encode
from .._state.history import History
from .._types import Message, Ranks, State


class Link:
    def __init__(self, host: Connection) -> None:
        self.host = host
        self.history = History()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A call that is cut short may still be using the memory, so no other may follow it."""
        with self.host.turn():
            try:
                yield
            except BaseException as error:
                if not (isinstance(error, Exception) and self.host.is_answered):
                    self.host.abandon("a call was interrupted")
                raise

    def call(self, op: str, **fields: object) -> Any:  # noqa: ANN401
        with self.turn():
            return self.host.call(op, **fields)

    def call_with_state(self, op: str, state: State | None, allow_pickle: bool, **fields: object) -> Any:  # noqa: ANN401
        """Hands over the state if the host asks for it. Call it within a turn."""
        host = self.host
        reply = host.call(op, **fields)
        if not (isinstance(reply, dict) and "phase" in reply):
            return reply
        try:
            encoded = encode(state, Ranks(), allow_pickle=allow_pickle, history=self.history)
            encoded.blocks.copy_out(host.borrow_memory(encoded.blocks.size))
        except Exception as error:
            host.receive(host.send("next", failure=to_failure(error)))
            raise
        return host.call("next", encoded.values, blocks=encoded.blocks.message())

    def transfer(self, op: str, table: Message, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Pulls into values, or pushes them. Both tensors are contiguous and in main memory."""
        host, key_bytes, value_bytes = self.host, keys.nbytes, values.nbytes
        with self.turn():
            if key_bytes + value_bytes > host.memory.size:
                host.borrow_memory(key_bytes + value_bytes)
            address = host.memory.address
            ctypes.memmove(address, keys.data_ptr(), key_bytes)
            if op == "ps.push":
                ctypes.memmove(address + key_bytes, values.data_ptr(), value_bytes)
            host.call(op, keys=keys.numel(), **table)
            if op == "ps.pull":
                ctypes.memmove(values.data_ptr(), address + key_bytes, value_bytes)
