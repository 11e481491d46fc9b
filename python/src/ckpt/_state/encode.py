"""The walk of a save: it turns a state into blocks and the JSON of docs/reference/format.md."""

import json
from collections.abc import Callable, Iterator
from typing import Literal

from .._arrays.array_kind import ArrayKind, DistributedKind
from .._arrays.blocks import Blocks
from .._arrays.immutable import ImmutableKind
from .._arrays.lookup import derives_from
from .._arrays.registry import array_kind
from .._arrays.torch import is_lazy
from .._arrays.view import Array, LacksData, Unsupported, View
from .._engine import collector
from .._engine.session import Encoded, Session
from .._errors import Error, UsageError
from .._peers import Peers
from .._types import Ranks
from . import (
    alike,
    buckets,
    composites,
    containers,
    global_generators,
    optimizers,
    references,
    replicas,
    training,
    values,
)
from .history import History
from .object_kind import ObjectKind, Surveyed, Writer
from .pieces import Choice, Named
from .registry import live_parts, object_kind
from .replicas import Comparison, Replica
from .roles import Roles
from .scalers import find_collapse
from .sharing import can_be_shared
from .survey import Survey
from .values import Node, Value

FORMAT = 1
# Of a document that a release which knows only the first would load wrongly, and without a word.
FORMAT_WITH_TRAINING = 2
_HINT = (
    "\nConvert these to plain values, give them state_dict and load_state_dict, or pass allow_pickle=True."
)


@collector.paused()
def encode(
    state: Value,
    ranks: Ranks,
    *,
    allow_pickle: bool,
    history: History | None = None,
    peers: Peers | None = None,
    roles: Roles | None = None,
    trial: Literal["untrained", "trained"] | None = None,
) -> Encoded:
    """Raises UsageError, with every path, for the values that cannot be stored.

    With a history it also stores what training has done beside the state_dicts. With peers it
    is collective, and compares the replicas. Without them, their first holder writes each.
    """
    try:
        if not isinstance(state, dict):
            raise UsageError(f"a state is a dict, not a {type(state).__qualname__}")
        survey = Survey(state)
        roles = roles or Roles(survey, history.exemptions if history else None)
        encoder = _Encoder(survey, roles, ranks, allow_pickle, is_untrained=trial == "untrained")
        known = optimizers.find_shared(survey, encoder.writers, peers) if peers and encoder.writers else {}
        encoder.writers |= alike.find_shared(survey, peers) if peers else {}
        _encode_document(encoder, state, survey, history, is_trial=trial is not None)
        choice = Choice(encoder.pieces, compares=trial is None)
        encoder.add_pieces(choice)
    except BaseException as error:
        if peers and type(error) is not Error:  # or the other ranks would wait
            replicas.compare([], peers, has_failed=True)
        raise
    comparison = (
        replicas.compare(encoder.replicas, peers, known=known | choice.sums) if peers else Comparison()
    )
    writers, shared = replicas.deal(encoder.replicas, comparison, ranks.world_size)
    for replica, writer in zip(encoder.replicas, writers, strict=True):
        if writer == ranks.rank:
            encoder.blocks.add(replica.name, replica.view, replica.role)
    text = json.dumps(encoder.document, separators=(",", ":"), allow_nan=False, check_circular=False)
    drifts = dict.fromkeys(choice.drifted, ranks.rank) | comparison.drifts
    findings = find_collapse(survey.objects)
    return Encoded(encoder.blocks, text.encode(), shared if ranks.world_size > 1 else "", drifts, findings)


def encode_for(session: Session, state: Value, history: History) -> Encoded:
    """Is encode for a trainer's save."""
    return encode(
        state, session.ranks, allow_pickle=session.allow_pickle, history=history, peers=session.peers()
    )


def _encode_document(
    encoder: "_Encoder", state: Value, survey: Survey, history: History | None, *, is_trial: bool
) -> None:
    document = encoder.document
    document["state"] = containers.KIND.encode(encoder, dict(state), "", Writer.EACH_RANK)
    encoder.end()
    if history:
        _encode_training(encoder, state, survey, history, is_trial=is_trial)
    document["generators"] = global_generators.capture()
    encoder.raise_refusals()
    if document["optimizers"] or document["extras"] or document.get("changed"):
        document["format"] = FORMAT_WITH_TRAINING


def _encode_training(
    encoder: "_Encoder", state: Value, survey: Survey, history: History, *, is_trial: bool
) -> None:
    history.note_start(state, survey, is_certain=False)
    encoder.document["changed"] = history.changes(state, survey)
    if first_values := history.first_values(state):
        if kept := first_values.kept_elsewhere(survey, encoder.holds):
            encoder.document["changed"]["kept"] = kept
        # A real save goes ahead, since an edited script can still load it.
        encoder.refuse(first_values.parted(survey) if is_trial else [])
    if not history.is_certain(state, survey):
        encoder.document["start_unknown"] = True
    buckets.encode(encoder)
    encoder.as_in_object(lambda: training.encode_gradients(encoder, history.loop))
    encoder.as_in_object(lambda: training.encode_adalora(encoder))


class _Encoder:
    """The Saving that kinds are handed."""

    def __init__(
        self, survey: Survey, roles: Roles, ranks: Ranks, allow_pickle: bool, *, is_untrained: bool
    ) -> None:
        self.blocks = Blocks()
        self.document: Node = {"format": FORMAT, "state": None, "replicated": []}
        self.document |= {"objects": {}, "optimizers": {}, "extras": {}}
        self.writers: dict[int, Writer] = {}
        self.ranks = ranks
        self.survey: Surveyed = survey
        self.replicas: list[Replica] = []
        self.pieces: list[Named] = []  # of the immutable arrays

        self._roles = roles
        self._alone = ranks.world_size == 1
        self._allow_pickle, self.is_untrained = allow_pickle, is_untrained
        self._refusals: list[str] = []
        self._could_pickle = False
        self._names = {"__metadata__"}  # which safetensors keeps for itself
        self._by_address: dict[int, tuple[View, Writer, str]] = {}
        self._others: list[View] = []  # the stored arrays that are not in _by_address
        self._held: set[object] = set()
        # By ID. Each array is held, so that no other can get its ID.
        self._immutable: dict[tuple[int, Writer], tuple[Node, Array]] = {}
        self._within: set[int] = set()
        self._pytrees_within = 0
        self._containers: dict[int, tuple[str, Value]] = {}  # each with its first path
        self._objects_within = 0
        self._at_end: list[Callable[[], None]] = []
        for part in () if self._alone else survey.objects.values():
            if survey.is_saved_by_itself(part) and (kind := object_kind(type(part))):
                self.writers |= kind.shared_arrays(part, ranks.world_size)

    def encode(self, value: Value, path: str, writer: Writer) -> Node:
        cls = type(value)
        if cls in values.AS_THEY_ARE:
            return value
        try:
            if library := array_kind(cls):
                if isinstance(library, DistributedKind):
                    return self._encode_distributed(library, value, path)
                if isinstance(library, ImmutableKind):
                    return self._encode_immutable(library, value, path, writer)
                return self._encode_array(library, library.view(value), path, writer)
            kind = object_kind(cls)
            if kind is None:
                return values.encode_scalar(value)
            if kind.is_container:
                return self._encode_container(kind, value, path, writer)
            return self._encode_object(kind, value, path, writer)
        except Unsupported as what:
            return self._encode_unusual(value, path, writer, what)

    def encode_extra(self, value: Value, path: str, writer: Writer) -> None:
        self.document["extras"][path] = self.encode(value, path, writer)

    def try_encode(self, value: Value, path: str, writer: Writer) -> Node:
        count, could_pickle = len(self._refusals), self._could_pickle
        node = self.encode(value, path, writer)
        if len(self._refusals) == count:
            return node
        del self._refusals[count:]
        self._could_pickle = could_pickle
        return None

    def live_parts(self, value: Value) -> Iterator[Value]:
        return live_parts(value)

    def holds(self, array: Array) -> bool:
        library = array_kind(type(array))
        if library is None:
            return all(map(self.holds, live_parts(array)))
        if is_lazy(array):
            return True
        view = library.view(array)
        first = self._by_address.get(view.address)
        self._held.update(_place(self._others.pop()) for _ in range(len(self._others)))
        return bool(first and _place(first[0]) == _place(view)) or _place(view) in self._held

    def at_end(self, action: Callable[[], None]) -> None:
        self._at_end.append(action)

    def end(self) -> None:
        for action in self._at_end:
            action()

    def as_in_object(self, action: Callable[[], Node]) -> Node:
        """Within an object's state a load makes every value anew, and so more can be stored."""
        self._objects_within += 1
        try:
            return action()
        finally:
            self._objects_within -= 1

    def refuse(self, problems: list[str]) -> None:
        self._refusals += problems

    def raise_refusals(self) -> None:
        if self._refusals:
            hint = _HINT if self._could_pickle else ""
            raise UsageError("the state cannot be saved:\n  " + "\n  ".join(self._refusals) + hint)

    def _encode_unusual(self, value: Value, path: str, writer: Writer, what: Unsupported) -> Node:
        if is_lazy(value):
            return {"$lazy": None}
        if self._objects_within and composites.is_sparse(value):
            return composites.encode_sparse(self, value, path, writer)
        if (self._objects_within or self._pytrees_within) and (name := references.name_of_code(value)):
            return {"$code": name}
        return self._pickle_or_refuse(value, path, what)

    def _pickle_or_refuse(self, value: Value, path: str, what: Unsupported) -> Node:
        if derives_from(type(value), "torch.utils.data", "DataLoader"):
            what = LacksData("a DataLoader, which has no state; put ckpt.Batches(loader) in its place")
        refusal = f"{path} is {what}"
        # A pickle of a distributed array would hold only this rank's part.
        is_partial = isinstance(what, LacksData) or isinstance(array_kind(type(value)), DistributedKind)
        if self._allow_pickle and not is_partial:
            try:
                return references.encode_pickle(value, self.survey)
            except Exception as error:  # noqa: BLE001 (pickle raises anything)
                refusal += f", which cannot be pickled: {error}"
        self._refusals.append(refusal)
        self._could_pickle |= not (self._allow_pickle or is_partial)
        return None

    def _encode_container(self, kind: ObjectKind, value: Value, path: str, writer: Writer) -> Node:
        if id(value) in self._within:
            raise Unsupported("a container that holds itself")
        if not self._objects_within and can_be_shared(value) and not kind.changes_in_place:
            first = self._containers.setdefault(id(value), (path, value))[0]
            if first != path:
                self.document.setdefault("shared", {})[path] = first
        self._within.add(id(value))
        self._pytrees_within += kind.may_hold_code
        try:
            return kind.encode(self, value, path, writer)
        finally:
            self._pytrees_within -= kind.may_hold_code
            self._within.remove(id(value))

    def _encode_object(self, kind: ObjectKind, value: Value, path: str, writer: Writer) -> Node:
        if id(value) in self._within or (self._objects_within and self.survey.is_saved_by_itself(value)):
            return {"$elsewhere": type(value).__qualname__}
        if self.is_untrained and not kind.may_be_tried_before_training:
            return None
        self.document["objects"].setdefault(path, type(value).__qualname__)
        writer = self.writers.get(id(value), writer)
        self._within.add(id(value))
        try:
            return self.as_in_object(lambda: kind.encode(self, value, path, writer))
        finally:
            self._within.remove(id(value))

    def _encode_array(self, kind: ArrayKind, array: View, path: str, writer: Writer) -> Node:
        tied = self._by_address.get(array.address)
        if tied and tied[1] is writer and array.is_tied_to(tied[0]):
            return _reference(kind, tied[2], array)
        role = self._roles.of(path, array)
        if self._alone or writer is Writer.EACH_RANK:
            name = self._new_name(path if self._alone else _owned_by(self.ranks.rank, path))
            self.blocks.add(name, array, role)
        else:
            name = self._new_name(path)
            self.replicas.append(Replica(name, array, role, range(self.ranks.world_size), writer))
        if tied:
            self._others.append(array)
        else:
            self._by_address[array.address] = array, writer, name
        return _reference(kind, name, array)

    def _encode_distributed(self, kind: DistributedKind, array: Array, path: str) -> Node:
        local, mesh = kind.view(array), kind.ranks(array)
        if len(mesh) > self.ranks.world_size:
            raise Unsupported(
                f"a {type(array).__name__} over {len(mesh)} ranks, and the Saver has {self.ranks.world_size}"
            )
        # Other meshes may hold other values under the same path, as pipeline stages do.
        name = self._new_name(path if len(mesh) == self.ranks.world_size else _owned_by(min(mesh), path))
        holders, role = kind.holders(array), self._roles.of(path, local)
        if len(holders) == 1:
            self.blocks.add(name, local, role)
        else:
            self.replicas.append(Replica(name, local, role, holders, None))
        self._others.append(local)
        return _reference(kind, name, local)

    def _encode_immutable(self, kind: ImmutableKind, array: Array, path: str, writer: Writer) -> Node:
        if tied := self._immutable.get((id(array), writer)):
            return tied[0]
        pieces, holders, whole = kind.pieces(array), kind.ranks(array), kind.view(array)
        rank, world_size = self.ranks.rank, self.ranks.world_size
        if self._alone and sum(piece.size for piece in pieces) == whole.form.size:
            name, sharer = path, None
        elif holders and (self._alone or holders[-1] >= world_size or bool(pieces) != (rank in holders)):
            raise LacksData(
                f"an array over {len(holders)} processes, and the Saver has other ranks; "
                "call jax.distributed.initialize before you make it, and give it no ranks"
            )
        elif holders:
            name, sharer = path if len(holders) == world_size else _owned_by(holders[0], path), None
        else:
            name, sharer = (_owned_by(rank, path), None) if writer is Writer.EACH_RANK else (path, writer)
        name, role = self._new_name(name), self._roles.of_immutable(path, whole)
        self.pieces += [Named(name, piece, role, sharer) for piece in pieces]
        node = _reference(kind, name, whole) | kind.notes(array)
        self._immutable[id(array), writer] = node, array
        return node

    def add_pieces(self, choice: Choice) -> None:
        for named in self.pieces:
            if replica := choice.replica(named, self.ranks.world_size):
                self.replicas.append(replica)
            else:
                self.blocks.add(named.name, choice.view(named), named.role)

    def _new_name(self, wanted: str) -> str:
        """Paths can be spelled alike, as those of {"a.b": x} and {"a": {"b": x}} are."""
        name = wanted = values.valid_text(wanted)
        count = 1
        while name in self._names:
            count += 1
            name = f"{wanted}#{count}"
        self._names.add(name)
        return name


def _owned_by(rank: int, path: str) -> str:
    return f"rank-{rank:05d}/{path}"


def _place(array: View) -> object:
    return array.address, array.form.dtype, array.form.whole or array.form.shape


def _reference(kind: ArrayKind, name: str, array: View) -> Node:
    node = {kind.tag: name, "dtype": array.form.packed} if array.form.packed else {kind.tag: name}
    if array.layout is not None and (device := kind.footprint(array.array)[1]) is not None:
        node["device"] = str(device)
    return node
