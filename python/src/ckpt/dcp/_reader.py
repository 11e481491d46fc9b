"""Loads what DCP has planned."""

import base64
import contextlib
import dataclasses
import io
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.futures import Future

from .._arrays.blocks import Blocks
from .._arrays.registry import view
from .._arrays.torch import dtype_named, tensor_at
from .._engine.load import Candidate, Staged
from .._errors import IncompatibleError, NoCheckpointError, UsageError
from .._reader import Reader, reading
from .._saver import Saver, session_of
from .._state.stored.dcp import is_dcps
from .._state.stored.reading import NothingToApply, read_values
from .._state.values import Node, Value, children_of
from .._types import Checkpoint, Number, check_number
from ._fitting import Fitting, Stored, deal_unread
from ._from_state import as_dcp
from ._together import load_together
from ._trees import caller_variable
from ._writer import check_same_ranks


class StorageReader(storage.StorageReader):
    """Gives dcp.load the newest checkpoint that verifies, or the one with that number.

    All ranks load the same one, which is then in loaded. After damage or a failed read the
    state is as it was. A trainer passes its Saver. Others pass a Reader, which fences
    nobody, and the process_group that they give dcp.load, if any.
    """

    def __init__(
        self,
        source: Saver | Reader,
        *,
        number: Number | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(source, Saver | Reader):
            raise UsageError(
                f"a StorageReader needs a ckpt.Saver or Reader, not a {type(source).__qualname__}"
            )
        check_number(number)
        self.loaded: Checkpoint | None = None
        self._source, self._number, self._group = source, number, process_group
        self._description = Metadata({})
        self._failure: Exception | None = None
        self._stored = Stored([])
        self._fitting: Fitting | None = None
        self._state: Value = None  # the one that dcp.load is filling

    def has_checkpoint(self) -> bool:
        """Returns False on a first run, when dcp.load would fail. With a Saver it is collective."""
        with contextlib.suppress(NoCheckpointError):
            return bool(self._load(lambda _: NothingToApply()))
        return False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise UsageError("leave out checkpoint_id: pick a checkpoint with StorageReader(number=)")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self) -> Metadata:
        def stage(candidate: Candidate) -> Staged:
            documents = self._read_documents(candidate)
            self._description, self._stored = _describe(documents), Stored(documents)
            return NothingToApply()

        self.loaded, self._description, self._failure = None, Metadata({}, planner_data={}), None
        self._state = caller_variable("_load_state_dict", "state_dict")
        try:
            self._load(stage)
        except Exception as error:  # noqa: BLE001 (DCP would make it an AssertionError, so the next call raises it)
            self._failure = error
        return self._description

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: object, **kwargs: object
    ) -> None:
        if self._failure:
            raise self._failure
        planner, state = (
            caller_variable(*where) for where in (("_load_state_dict", "planner"), ("load", "state_dict"))
        )
        self._fitting = None
        if isinstance(planner, DefaultLoadPlanner) and planner.flatten_state_dict and state is not None:
            # Whoever loads through a Reader, or asks for a partial load, may want only some keys.
            is_resume = isinstance(self._source, Saver) and not planner.allow_partial_load
            self._fitting = Fitting(planner, state, self._description, self._stored, is_resume=is_resume)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._fitting.claims() if self._fitting else {})

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if isinstance(self._source, Saver):
            check_same_ranks(self._source, len(plans))
        dealt = deal_unread(self._description, plans)
        return [
            dataclasses.replace(plan, storage_data=(len(plans), names))
            for plan, names in zip(plans, dealt, strict=True)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        def stage(candidate: Candidate) -> Staged:
            documents = self._read_documents(candidate)
            whole = self._fitting.extend(plan, unread) if self._fitting else plan
            _check_plan_fits(whole, self._description, _describe(documents))
            return _StagedItems(candidate, documents, whole, planner, self._fitting)

        world_size, unread = plan.storage_data
        if isinstance(self._source, Reader) and world_size > 1:
            self.loaded = load_together(self._source, stage, self._number, self._group, world_size)
        else:
            self.loaded = self._load(stage)
        self._fitting = self._state = None
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_documents(self, candidate: Candidate) -> list[Node]:
        if not candidate.is_in_parts and is_dcps(first := candidate.values(0)):
            return [first, *map(candidate.values, range(1, candidate.world_size))]
        if isinstance(self._source, Saver):
            rank, size = self._source.ranks.rank, self._source.ranks.world_size
        elif dist.is_initialized():
            rank, size = dist.get_rank(self._group), dist.get_world_size(self._group)
        else:
            rank, size = 0, 1
        return [as_dcp(candidate, self._state or {}, rank, size)]

    def _load(self, stage: Callable[[Candidate], Staged]) -> Checkpoint:
        if isinstance(self._source, Saver):
            found = session_of(self._source).load(stage, self._number)
        else:
            with reading(self._source) as session:
                found = session.load(stage, self._number)
        if found is None:
            raise NoCheckpointError(f"no checkpoint in {self._source.root}")
        return found


class _StagedItems(NothingToApply):
    """Reads and verifies all that the plan asks for. Only apply hands it to the planner."""

    def __init__(
        self,
        candidate: Candidate,
        documents: list[Node],
        plan: LoadPlan,
        planner: LoadPlanner,
        fitting: Fitting | None,
    ) -> None:
        self._planner, self._fitting = planner, fitting
        self._value_items = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        self._tensor_items = [
            item for item in plan.items if item.type is LoadItemType.TENSOR and all(item.lengths)
        ]
        names = {item.storage_index.fqn for item in self._value_items}
        self._serialized = _read_as_bytes(candidate, documents, names)

        tensors = {name: tensor for document in documents for name, tensor in document["tensors"].items()}
        self._blocks = Blocks()
        for item in self._tensor_items:
            stored = tensors[item.storage_index.fqn]
            # It describes the block, and takes no memory.
            block = view(
                torch.empty((), dtype=dtype_named(stored["dtype"]), device="cpu").expand(item.lengths)
            )
            if list(item.lengths) != stored["shape"]:
                block.form = block.form.as_shard(stored["shape"], item.storage_offsets)
            self._blocks.add(stored.get("name", item.storage_index.fqn), block)
        self._memory = candidate.read(self._blocks)

    def apply(self) -> None:
        if self._fitting:
            self._fitting.reshape_state()
        for item in self._value_items:
            load = self._fitting.load_bytes if self._fitting else self._planner.load_bytes
            load(item, io.BytesIO(self._serialized[item.storage_index.fqn]))
        blocks = zip(self._tensor_items, self._blocks.positions, self._blocks.views, strict=True)
        for item, position, block in blocks:
            target = self._planner.resolve_tensor(item).detach()
            target.copy_(tensor_at(self._memory, position, block))
            self._planner.commit_tensor(item, target)


def _describe(documents: list[Node]) -> Metadata:
    """Shows DCP each tensor as one chunk. The agent puts any box of it together from the shards."""
    entries: dict[str, STORAGE_TYPES] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    for document in documents:
        for name, tensor in document["tensors"].items():
            size = torch.Size(tensor["shape"])
            whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            entries[name] = TensorStorageMetadata(
                TensorProperties(dtype_named(tensor["dtype"])), size, [whole]
            )
        for name in (*(children_of(document["values"]["state"]) or {}), *document["bytes"]):
            entries[name] = BytesStorageMetadata()
        paths |= {name: tuple(path) for name, path in document["paths"].items()}
    return Metadata(entries, planner_data=paths)


def _read_as_bytes(candidate: Candidate, documents: list[Node], names: set[str]) -> dict[str, bytes]:
    """Returns values in the form that a planner loads. What was JSON is pickled only in memory."""
    values = {}
    for document in documents:
        for name in names & document["bytes"].keys():
            if not candidate.allow_pickle:
                raise IncompatibleError(f"{name} may be pickled; pass allow_pickle=True if you trust it")
            values[name] = base64.b64decode(document["bytes"][name])
        decoded = read_values(candidate, document["values"], names.__contains__)
        for name, value in decoded.items():
            buffer = io.BytesIO()
            torch.save(value, buffer)
            values[name] = buffer.getvalue()
    return values


def _check_plan_fits(plan: LoadPlan, planned_for: Metadata, found: Metadata) -> None:
    """After a fall back, or a newer commit, the plan was made for another checkpoint."""
    expected, entries = planned_for.state_dict_metadata, found.state_dict_metadata
    names = {item.storage_index.fqn for item in plan.items} | (entries.keys() - expected.keys())
    different = sorted(name for name in names if entries.get(name) != expected.get(name))
    if different:
        raise IncompatibleError(
            f"DCP planned for another checkpoint, which differs from this one in {', '.join(different)}; "
            "pass this one's number to StorageReader"
        )
