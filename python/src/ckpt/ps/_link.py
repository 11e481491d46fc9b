"""A client's calls to its agent."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from .._engine.agent import Agent
from .._errors import to_failure
from .._state.encode import encode
from .._types import Message, Ranks, State


class Link:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A call that is cut short may still be using the memory, so no other may follow it."""
        with self.agent.turn():
            try:
                yield
            except BaseException as error:
                if not (isinstance(error, Exception) and self.agent.is_answered):
                    self.agent.abandon("a call was interrupted")
                raise

    def call(self, op: str, **fields: object) -> Message:
        with self.turn():
            return self.agent.call(op, b"", **fields)

    def call_with_state(self, op: str, state: State | None, allow_pickle: bool, **fields: object) -> Message:
        """Hands over the state if the agent asks for it. Call it within a turn."""
        agent = self.agent
        reply = agent.call(op, b"", **fields)
        if "phase" not in reply:
            return reply
        try:
            encoded = encode(state, Ranks(), allow_pickle=allow_pickle)
            encoded.blocks.copy_out(agent.borrow_memory(encoded.blocks.size))
        except Exception as error:
            agent.receive(agent.send("next", failure=to_failure(error)))
            raise
        return agent.call("next", encoded.values, blocks=encoded.blocks.message())

    def transfer(self, op: str, table: Message, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Pulls into values, or pushes them. Both tensors are contiguous and in main memory."""
        agent, key_bytes, value_bytes = self.agent, keys.nbytes, values.nbytes
        with self.turn():
            if key_bytes + value_bytes > agent.memory.size:
                agent.borrow_memory(key_bytes + value_bytes)
            address = agent.memory.address
            ctypes.memmove(address, keys.data_ptr(), key_bytes)
            if op == "ps.push":
                ctypes.memmove(address + key_bytes, values.data_ptr(), value_bytes)
            agent.call(op, ps=table | {"keys": keys.numel()})
            if op == "ps.pull":
                ctypes.memmove(values.data_ptr(), address + key_bytes, value_bytes)
