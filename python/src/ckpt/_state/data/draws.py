"""Gives a loader random numbers of its own, so that a replay needs none of the trainer's draws."""

import base64
import contextlib
import copy
import hashlib
import importlib
import json
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping

from ..._arrays.lookup import derives_from
from ..values import Node, Value, encode_bytes
from .parts import named_in_code, reachable

# The states of generators as text, by name.
Snapshot = dict[str, str]


def seed_from(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest(), "little")


class _Python:
    """The other libraries' generators differ from Python's in some of these methods."""

    def __init__(self, generator: Value) -> None:
        self._generator = generator

    def get(self) -> Value:
        return self._generator.getstate()

    def put(self, state: Value) -> None:
        self._generator.setstate((state[0], tuple(state[1]), state[2]))

    def seed(self, seed: int) -> None:
        self._generator.seed(seed)

    def enter(self, state: Value) -> Value:
        """Sets what leave last returned, unless that is None, and returns what leave needs."""
        outer = self.get()
        if state is not None:
            self.put(state)
        return outer

    def leave(self, saved: Value) -> Value:
        return self.enter(saved)

    def snapshot(self) -> str:
        return json.dumps(self.get(), separators=(",", ":"), default=lambda array: array.tolist())

    def restore(self, text: str) -> None:
        self.put(json.loads(text))


class _NumpyLegacy(_Python):
    def get(self) -> Value:
        return self._generator.get_state(legacy=False)

    def put(self, state: Value) -> None:
        self._generator.set_state(state)

    def seed(self, seed: int) -> None:
        self._generator.seed(seed & 0xFFFFFFFF)


class _NumpyGlobal(_NumpyLegacy):
    """Exchanging the source of bits is far quicker than copying its state both ways."""

    def enter(self, state: Value) -> Value:
        bits, outer = self._generator.get_bit_generator(), self.get()
        self._generator.set_bit_generator(copy.deepcopy(bits) if state is None else state)
        return bits, outer

    def leave(self, saved: Value) -> Value:
        (bits, outer), inner = saved, self._generator.get_bit_generator()
        self._generator.set_bit_generator(bits)
        if outer["has_gauss"]:  # a spare normal deviate, which the exchange has dropped
            self.put(outer)
        return inner


class _NumpyBits(_Python):
    def get(self) -> Value:
        return self._generator.state

    def put(self, state: Value) -> None:
        self._generator.state = state

    def seed(self, seed: int) -> None:
        self.put(type(self._generator)(seed).state)


class _Torch(_Python):
    def get(self) -> Value:
        return self._generator.get_state()

    def put(self, state: Value) -> None:
        self._generator.set_state(state)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def snapshot(self) -> str:
        return encode_bytes(bytes(self.get().tolist()))

    def restore(self, text: str) -> None:
        torch = sys.modules["torch"]
        self.put(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))


def _global_generators() -> dict[str, _Python]:
    found = {"python": _Python(random)}
    if "numpy" in sys.modules:  # which imports its generator only at the first draw
        module = importlib.import_module("numpy.random")
        found["numpy"] = (_NumpyGlobal if hasattr(module, "set_bit_generator") else _NumpyLegacy)(module)
    if torch := sys.modules.get("torch"):
        found["torch"] = _Torch(torch.default_generator)
        if torch.cuda.is_initialized():
            found["cuda"] = _Torch(torch.cuda.default_generators[torch.cuda.current_device()])
    return found


def _own_generators(owner: Value) -> Iterator[tuple[str, _Python]]:
    """The names start with a dot, unlike those of the global generators."""
    default = getattr(sys.modules.get("torch"), "default_generator", None)
    legacy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)  # private: NumPy's global one
    parts, bits = reachable(owner), set()
    for path, part in (parts | named_in_code(parts)).items():
        if type(part) is random.Random:
            yield f".{path}", _Python(part)
        elif derives_from(type(part), "torch", "Generator") and part is not default:
            yield f".{path}", _Torch(part)
        elif derives_from(type(part), "numpy.random", "Generator") and id(part.bit_generator) not in bits:
            bits.add(id(part.bit_generator))
            yield f".{path}", _NumpyBits(part.bit_generator)
        elif derives_from(type(part), "numpy.random", "RandomState") and part is not legacy:
            yield f".{path}", _NumpyLegacy(part)


class Generators:
    """The global generators, and those that an owner holds.

    Within a with block they have a second set of states, which goes on from one block to the next.
    """

    def __init__(self, owner: Value = None, *, with_global: bool = True) -> None:
        self._global = _global_generators() if with_global else {}
        self._all = self._global | dict(_own_generators(owner))
        self._aside: list[Value] = [None] * len(self._all)

    def __enter__(self) -> None:
        self._aside = [each.enter(state) for each, state in zip(self._all.values(), self._aside, strict=True)]

    def __exit__(self, *_: object) -> None:
        self._aside = [each.leave(state) for each, state in zip(self._all.values(), self._aside, strict=True)]

    def snapshot(self) -> Snapshot:
        return {name: generator.snapshot() for name, generator in self._all.items()}

    def restore(self, snapshot: Snapshot) -> None:
        for name in snapshot.keys() & self._all.keys():
            self._all[name].restore(snapshot[name])

    def seeds(self) -> dict[str, int]:
        """Returns a seed for each generator that depends on its state alone. It draws nothing."""
        return {name: seed_from(text) for name, text in self.snapshot().items()}

    def seed(self, seeds: Mapping[str, int], *salt: int, default: int | None = None) -> None:
        for name, generator in self._all.items():
            if (seed := seeds.get(name, default)) is not None:
                generator.seed(seed_from(seed, name, salt))

    def global_part(self, snapshot: Snapshot) -> Snapshot:
        return {name: snapshot[name] for name in self._global}


def differing(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    return {name: text for name, text in snapshot.items() if other.get(name) != text}


def split(snapshot: Snapshot, names: Collection[str]) -> tuple[Snapshot, Snapshot]:
    """Returns the part with those names, and the rest."""
    named = {name: text for name, text in snapshot.items() if name in names}
    return named, differing(snapshot, named)


class Draws:
    """The random numbers of one pass over some data, which all follow from start.

    Fetch the first item within first(), and the others within a with block of generators.
    """

    def __init__(self, generators: Generators, start: Snapshot | None, salt: int = 0) -> None:
        self.generators, self.start = generators, start
        self.after_first: Snapshot = {}
        self._salt = salt
        self._after_seeding: Snapshot = {}

    @contextlib.contextmanager
    def first(self) -> Iterator[None]:
        """Without a start it draws from the trainer's generators, just as the data would without us."""
        generators = self.generators
        with contextlib.nullcontext() if self.start is None else generators:
            generators.restore(self.start or {})
            self.start = generators.snapshot()
            yield
            now = generators.snapshot()
        self.after_first = generators.global_part(now)
        with generators:
            generators.restore(now)
            # Going on from copies of the global generators would repeat the trainer's numbers.
            generators.seed({name: seed_from(text) for name, text in self.after_first.items()}, self._salt)
            self._after_seeding = generators.snapshot()

    def describe(self, look_ahead: Callable[[], object] = lambda: None) -> Node:
        """Returns what go_on_from needs. Call it within a with block of generators."""
        now = self.generators.snapshot()
        look_ahead()
        busy = list(differing(self.generators.snapshot(), self._after_seeding))
        return {"after_first": self.after_first, "now": now, "busy": busy}

    def go_on_from(self, saved: Node, reopen: Callable[[], object], fetch: Callable[[], object]) -> None:
        """Takes the place of first, for data that finds its own place.

        The first fetch may draw the pass's order again. So a generator that no later item has drawn
        from stays as it was at the start until then.
        """
        busy, idle = split(saved["now"], saved["busy"])
        with self.generators:
            self.generators.restore(self.start or {})
            reopen()
            self.generators.restore(busy)
            fetch()
            self.generators.restore(idle)
        self.after_first, self._after_seeding = saved["after_first"], idle

    def next_start(self) -> Snapshot:
        with self.generators:
            return self.generators.snapshot() | self.after_first
