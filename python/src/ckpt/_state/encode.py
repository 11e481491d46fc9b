"""Turns a state into blocks and a JSON document. docs/reference/format.md describes both."""

import enum
import hashlib
import heapq
import json
import pickle

from .._arrays import dtensor as _dtensor
from .._arrays.blocks import Blocks
from .._arrays.view import Unsupported, View, is_numpy, is_torch, plain_tensor_type, view
from .._engine import collector as _collector
from .._engine.session import Encoded
from .._errors import UsageError
from .._types import Ranks
from . import generators as _generators
from . import objects as _objects
from . import values as _values
from .objects import Replicated
from .values import Node, Value

FORMAT = 1


@_collector.paused()
def encode(state: Value, ranks: Ranks, *, allow_pickle: bool) -> Encoded:
    """Raises UsageError, with every path, for the values that cannot be stored."""
    if not isinstance(state, dict):
        raise UsageError(f"a state is a dict, not a {type(state).__qualname__}")
    encoder = _Encoder(state, ranks, allow_pickle)
    document = {
        "format": FORMAT,
        "state": encoder.encode_container(dict(state), "", _Writer.EACH_RANK),
        "replicated": encoder.replicated_paths,
        "optimizers": encoder.optimizers,
        "generators": _generators.capture(),
    }
    if encoder.refusals:
        hint = "" if allow_pickle else "\nConvert these to plain values, or pass allow_pickle=True."
        raise UsageError("the state cannot be saved:\n  " + "\n  ".join(encoder.refusals) + hint)
    shared = encoder.deal_replicated()
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False)
    return Encoded(encoder.blocks, text.encode(), shared)


def child_path(path: str, key: Value) -> str:
    return f"{path}.{key}" if path else str(key)


class _Writer(enum.Enum):
    """Who writes a tensor."""

    EACH_RANK = enum.auto()
    ANY_RANK = enum.auto()
    RANK_0 = enum.auto()


class _Encoder:
    def __init__(self, state: Value, ranks: Ranks, allow_pickle: bool) -> None:
        self.blocks = Blocks()
        self.refusals: list[str] = []
        self.replicated_paths: list[str] = []
        self.optimizers: dict[str, Node] = {}

        self._ranks = ranks
        self._plain_tensor = plain_tensor_type()
        self._alone = ranks.world_size == 1
        self._allow_pickle = allow_pickle
        self._names = {"__metadata__"}  # which safetensors keeps for itself
        self._by_address: dict[int, tuple[View, _Writer, str]] = {}
        self._replicated: list[tuple[str, View, _Writer]] = []
        self._within: set[int] = set()
        self._within_object = False
        self._ddp_parameters: set[int] = set()
        self._ddp_buffers: set[int] = set()
        if not self._alone:
            self._ddp_parameters, self._ddp_buffers = _objects.kept_equal_by_ddp(state, ranks.world_size)

    def encode(self, value: Value, path: str, writer: _Writer) -> Node:
        try:
            if type(value) is self._plain_tensor:  # by far the most common, so it comes first
                return self._encode_array("$tensor", view(value), path, writer)
            if type(value) in _values.AS_THEY_ARE:
                return value
            if is_torch(value):
                if _dtensor.is_dtensor(value):
                    return self._encode_dtensor(value, path)
                return self._encode_array("$tensor", view(value), path, writer)
            if is_numpy(value):
                return self._encode_array("$array", view(value), path, writer)
            if isinstance(value, Replicated):
                self.replicated_paths.append(path)
                return self.encode(value.value, path, _Writer.ANY_RANK)
            if _values.items_of(value) is not None:
                return self.encode_container(value, path, writer)
            accessors = _objects.accessors_of(value)
            if accessors:
                return self._encode_object(value, accessors, path, writer)
            return _values.encode_scalar(value)
        except Unsupported as what:
            return self._pickle_or_refuse(value, path, str(what))

    def _pickle_or_refuse(self, value: Value, path: str, what: str) -> Node:
        if self._allow_pickle and not _is_partial(value):
            try:
                return {"$pickle": _values.encode_bytes(pickle.dumps(value))}
            except Exception as error:  # noqa: BLE001 (pickle raises anything)
                what += f", which cannot be pickled: {error}"
        self.refusals.append(f"{path} is {what}")
        return None

    def encode_container(self, value: Value, path: str, writer: _Writer) -> Node:
        if id(value) in self._within:
            raise Unsupported("a container that holds itself")
        self._within.add(id(value))
        items = _values.items_of(value) or ()
        nodes = {key: self.encode(item, child_path(path, key), writer) for key, item in items}
        self._within.remove(id(value))
        return _values.encode_container(value, nodes)

    def _encode_object(self, value: Value, accessors: _objects.Accessors, path: str, writer: _Writer) -> Node:
        if self._within_object:
            raise Unsupported(f"a {type(value).__qualname__} inside another object's state_dict")
        self._within_object = True
        try:
            if _objects.is_module(value):
                return self._encode_module(_objects.unwrap(value), path, writer)
            if _objects.is_optimizer(value):
                return self._encode_optimizer(value, path, writer)
            return self.encode(accessors.get(), path, writer)
        finally:
            self._within_object = False

    def _encode_module(self, module: Value, path: str, writer: _Writer) -> Node:
        writers = {}
        if self._ddp_parameters:
            named = (
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            )
            writers = {name: self._writer_of(tensor, writer) for name, tensor in named}
        nodes = {
            key: self.encode(item, child_path(path, key), writers.get(key, writer))
            for key, item in module.state_dict().items()
        }
        return _values.encode_container({}, nodes)

    def _writer_of(self, tensor: Value, otherwise: _Writer) -> _Writer:
        if id(tensor) in self._ddp_buffers:
            return _Writer.RANK_0
        return _Writer.ANY_RANK if id(tensor) in self._ddp_parameters else otherwise

    def _encode_optimizer(self, optimizer: Value, path: str, writer: _Writer) -> Node:
        parameters = _objects.parameters_of(optimizer)
        shapes = [list(parameter.shape) for parameter in parameters]
        self.optimizers[path] = {"class": type(optimizer).__name__, "shapes": shapes}
        # Equal gradients give equal state, unless the optimizer itself talks to other ranks.
        is_local = type(optimizer).__module__.startswith("torch.optim.")
        if is_local and all(id(parameter) in self._ddp_parameters for parameter in parameters):
            writer = _Writer.ANY_RANK
        return self.encode(optimizer.state_dict(), path, writer)

    def _encode_array(self, tag: str, array: View, path: str, writer: _Writer) -> Node:
        tied = self._by_address.get(array.address)
        if tied and tied[1] is writer and array.form.size and array.is_same(tied[0]):
            return _reference(tag, tied[2], array)
        if self._alone or writer is _Writer.EACH_RANK:
            name = self._new_name(path if self._alone else _owned_by(self._ranks.rank, path))
            self.blocks.add(name, array)
        else:
            name = self._new_name(path)
            self._replicated.append((name, array, writer))
        if not tied:
            self._by_address[array.address] = array, writer, name
        return _reference(tag, name, array)

    def _encode_dtensor(self, tensor: Value, path: str) -> Node:
        local, mesh = _dtensor.view_local(tensor), _dtensor.mesh_ranks(tensor)
        if len(mesh) > self._ranks.world_size:
            raise Unsupported(f"a DTensor over {len(mesh)} ranks, and the Saver has {self._ranks.world_size}")
        # Other meshes may hold other values under the same path, as pipeline stages do.
        name = self._new_name(path if len(mesh) == self._ranks.world_size else _owned_by(min(mesh), path))
        if _dtensor.is_writer(tensor, name):
            self.blocks.add(name, local)
        return _reference("$dtensor", name, local)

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
        loads = [(0, rank) for rank in range(self._ranks.world_size)]
        for name, array, writer in sorted(self._replicated, key=lambda item: (-item[1].form.size, item[0])):
            digest.update(ascii((name, array.form.dtype, array.form.shape, writer.name)).encode())
            rank = 0
            if writer is _Writer.ANY_RANK:
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + array.form.size, rank))
            if rank == self._ranks.rank:
                self.blocks.add(name, array)
        return digest.hexdigest()[:16]


def _is_partial(value: Value) -> bool:
    """Reports whether a pickle of it would lack data, as that of an offloaded weight does."""
    return _dtensor.is_dtensor(value) or (is_torch(value) and value.is_meta)


def _owned_by(rank: int, path: str) -> str:
    return f"rank-{rank:05d}/{path}"


def _reference(tag: str, name: str, array: View) -> Node:
    return {tag: name, "dtype": array.form.packed} if array.form.packed else {tag: name}
