"""The processes of jax.distributed. They agree through its coordinator's table of keys."""

import ast
import contextlib
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import Error
from .group import SHORT_WAIT, Operation, Patience, wait_for

T = TypeVar("T")

_STOP_NOTICE = "RECEIVED_PREEMPTION_NOTICE"  # JAX sets this key
_rounds = itertools.count()


def _client() -> Any:  # noqa: ANN401
    distributed = sys.modules.get("jax._src.distributed")  # private: no public call gives the client
    return distributed.global_state.client if distributed else None


def has_stop_notice() -> bool:
    """Reports whether the handler that jax.distributed installs has taken a SIGTERM, on any process."""
    if client := _client():
        with contextlib.suppress(RuntimeError):  # there is no such key
            return bool(client.key_value_try_get(_STOP_NOTICE))
    return False


class JaxGroup:
    def __init__(self) -> None:
        jax = sys.modules["jax"]
        self.rank: int = jax.process_index()
        self.world_size: int = jax.process_count()
        self._client = _client()

    @classmethod
    def find(cls) -> "JaxGroup | None":
        return cls() if _client() else None

    def reduce(self, votes: list[int], operation: Operation, patience: Patience) -> list[int]:
        combine = max if operation == "MAX" else sum
        result: list[int] = self._meet(
            votes, lambda each: [int(combine(place)) for place in zip(*each, strict=True)], patience
        )
        return result

    def gather(self, value: T) -> list[T]:
        return list(self._meet(value, list, lambda: None))

    def share(self, text: str) -> str:
        return str(self._meet(text, lambda each: each[0], lambda: None))

    def _meet(self, value: object, combine: Callable[[list[Any]], object], patience: Patience) -> Any:  # noqa: ANN401
        """Rank 0 combines all ranks' values, and each returns the result."""
        number = next(_rounds)
        folder = f"ckpt/{number}"
        try:
            if self.rank:
                self._client.key_value_set(f"{folder}/{self.rank}", ascii(value))
                return self._get(f"{folder}/result", patience)
            others = [self._get(f"{folder}/{rank}", patience) for rank in range(1, self.world_size)]
            result = combine([value, *others])
            self._client.key_value_set(f"{folder}/result", ascii(result))
            self._client.key_value_delete(f"ckpt/{number - 1}")  # all have read it by now
        except RuntimeError as error:
            raise Error(f"another rank has gone: {error}") from error
        return result

    def _get(self, key: str, patience: Patience) -> Any:  # noqa: ANN401
        texts: list[str] = []

        def arrives() -> bool:
            try:
                texts.append(self._client.blocking_key_value_get(key, int(1000 * SHORT_WAIT)))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            return bool(texts)

        wait_for(arrives, patience)
        return ast.literal_eval(texts[0])
