"""The walk of a save: it turns a state into blocks and the JSON of docs/reference/format.md."""

import hashlib
import heapq
import json
import pickle

from .._arrays.array_kind import DistributedKind
from .._arrays.blocks import Blocks
from .._arrays.registry import array_kind
from .._arrays.view import Array, LacksData, Unsupported, View
from .._engine import collector
from .._engine.session import Encoded
from .._errors import UsageError
from .._types import Ranks
from . import containers, global_generators, values
from .object_kind import ObjectKind, Writer
from .registry import live_parts, object_kind
from .values import Node, Value

FORMAT = 1


@collector.paused()
def encode(state: Value, ranks: Ranks, *, allow_pickle: bool) -> Encoded:
    """Raises UsageError, with every path, for the values that cannot be stored."""
    if not isinstance(state, dict):
        raise UsageError(f"a state is a dict, not a {type(state).__qualname__}")
    encoder = _Encoder(state, ranks, allow_pickle)
    document = encoder.document
    document["state"] = containers.KIND.encode(encoder, dict(state), "", Writer.EACH_RANK)
    document["generators"] = global_generators.capture()
    if encoder.refusals:
        hint = "" if allow_pickle else "\nConvert these to plain values, or pass allow_pickle=True."
        raise UsageError("the state cannot be saved:\n  " + "\n  ".join(encoder.refusals) + hint)
    shared = encoder.deal_replicated()
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    return Encoded(encoder.blocks, text.encode(), shared)


class _Encoder:
    """The Saving that kinds are handed."""

    def __init__(self, state: Value, ranks: Ranks, allow_pickle: bool) -> None:
        self.blocks = Blocks()
        self.refusals: list[str] = []
        self.document: Node = {"format": FORMAT, "state": None, "replicated": [], "optimizers": {}}
        self.writers: dict[int, Writer] = {}

        self.ranks = ranks
        self._alone = ranks.world_size == 1
        self._allow_pickle = allow_pickle
        self._names = {"__metadata__"}  # which safetensors keeps for itself
        self._by_address: dict[int, tuple[View, Writer, str]] = {}
        self._replicated: list[tuple[str, View, Writer]] = []
        self._within: set[int] = set()
        self._within_object = False
        for part in () if self._alone else live_parts(state):
            if kind := object_kind(type(part)):
                self.writers |= kind.shared_arrays(part, ranks.world_size)

    def encode(self, value: Value, path: str, writer: Writer) -> Node:
        cls = type(value)
        if cls in values.AS_THEY_ARE:
            return value
        try:
            if library := array_kind(cls):
                if isinstance(library, DistributedKind):
                    return self._encode_distributed(library, value, path)
                return self._encode_array(library.tag, library.view(value), path, writer)
            kind = object_kind(cls)
            if kind is None:
                return values.encode_scalar(value)
            if kind.is_container:
                return self._encode_container(kind, value, path, writer)
            return self._encode_object(kind, value, path, writer)
        except Unsupported as what:
            return self._pickle_or_refuse(value, path, what)

    def _pickle_or_refuse(self, value: Value, path: str, what: Unsupported) -> Node:
        refusal = f"{path} is {what}"
        # A pickle of a distributed array would hold only this rank's part.
        is_partial = isinstance(what, LacksData) or isinstance(array_kind(type(value)), DistributedKind)
        if self._allow_pickle and not is_partial:
            try:
                return {"$pickle": values.encode_bytes(pickle.dumps(value))}
            except Exception as error:  # noqa: BLE001 (pickle raises anything)
                refusal += f", which cannot be pickled: {error}"
        self.refusals.append(refusal)
        return None

    def _encode_container(self, kind: ObjectKind, value: Value, path: str, writer: Writer) -> Node:
        if id(value) in self._within:
            raise Unsupported("a container that holds itself")
        self._within.add(id(value))
        try:
            return kind.encode(self, value, path, writer)
        finally:
            self._within.remove(id(value))

    def _encode_object(self, kind: ObjectKind, value: Value, path: str, writer: Writer) -> Node:
        if self._within_object:
            raise Unsupported(f"a {type(value).__qualname__} inside another object's state_dict")
        self._within_object = True
        try:
            return kind.encode(self, value, path, writer)
        finally:
            self._within_object = False

    def _encode_array(self, tag: str, array: View, path: str, writer: Writer) -> Node:
        tied = self._by_address.get(array.address)
        if tied and tied[1] is writer and array.form.size and array.is_same(tied[0]):
            return _reference(tag, tied[2], array)
        if self._alone or writer is Writer.EACH_RANK:
            name = self._new_name(path if self._alone else _owned_by(self.ranks.rank, path))
            self.blocks.add(name, array)
        else:
            name = self._new_name(path)
            self._replicated.append((name, array, writer))
        if not tied:
            self._by_address[array.address] = array, writer, name
        return _reference(tag, name, array)

    def _encode_distributed(self, kind: DistributedKind, array: Array, path: str) -> Node:
        local, mesh = kind.view(array), kind.ranks(array)
        if len(mesh) > self.ranks.world_size:
            raise Unsupported(
                f"a {type(array).__name__} over {len(mesh)} ranks, and the Saver has {self.ranks.world_size}"
            )
        # Other meshes may hold other values under the same path, as pipeline stages do.
        name = self._new_name(path if len(mesh) == self.ranks.world_size else _owned_by(min(mesh), path))
        if kind.is_writer(array, name):
            self.blocks.add(name, local)
        return _reference(kind.tag, name, local)

    def _new_name(self, wanted: str) -> str:
        """Paths can be spelled alike, as those of {"a.b": x} and {"a": {"b": x}} are."""
        name, count = wanted, 1
        while name in self._names:
            count += 1
            name = f"{wanted}#{count}"
        self._names.add(name)
        return name

    def deal_replicated(self) -> str:
        """Takes this rank's part of the replicated tensors, and returns a digest of them all.

        Each goes, largest first, to the rank with the fewest bytes so far. All ranks that
        have the same digest make the same deal.
        """
        if self._alone:
            return ""
        digest = hashlib.sha256()
        loads = [(0, rank) for rank in range(self.ranks.world_size)]
        for name, array, writer in sorted(self._replicated, key=lambda item: (-item[1].form.size, item[0])):
            digest.update(ascii((name, array.form.dtype, array.form.shape, writer.name)).encode())
            rank = 0
            if writer is Writer.ANY_RANK:
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + array.form.size, rank))
            if rank == self.ranks.rank:
                self.blocks.add(name, array)
        return digest.hexdigest()[:16]


def _owned_by(rank: int, path: str) -> str:
    return f"rank-{rank:05d}/{path}"


def _reference(tag: str, name: str, array: View) -> Node:
    return {tag: name, "dtype": array.form.packed} if array.form.packed else {tag: name}
