"""Saves what DCP has planned. docs/reference/format.md describes the result."""

import copy
import io
import json
import os
from collections.abc import Mapping
from typing import Any, NoReturn, SupportsFloat, SupportsIndex

import torch
from torch.distributed.checkpoint import staging, storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.futures import Future
from torch.utils._pytree import tree_map  # private: it has no public form

from .._arrays.blocks import Blocks
from .._arrays.torch import KIND, name_of
from .._arrays.view import Unsupported, View
from .._engine.session import Encoded
from .._engine.status import Status
from .._errors import UsageError, log
from .._saver import Saver, session_of
from .._state import global_generators
from .._state.encode import encode
from .._state.roles import guess_role
from .._state.stored.dcp import FORMAT
from .._state.values import Node, Value, encode_bytes
from .._types import Checkpoint
from ._replicas import from_one_replica, with_checksums
from ._trees import Path, caller_variable, empty_dicts, integer_keys


class StorageWriter(storage.StorageWriter):
    """Makes one dcp.save or dcp.async_save a checkpoint of the Saver, whose ranks must be DCP's.

    When the call or its future ends without an error, the checkpoint is durable and is
    in saved.
    """

    def __init__(
        self,
        saver: Saver,
        *,
        step: SupportsIndex,
        epoch: SupportsIndex = 0,
        metrics: Mapping[str, SupportsFloat] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(saver, Saver):
            raise UsageError(f"a StorageWriter needs a ckpt.Saver, not a {type(saver).__qualname__}")
        self.saved: Checkpoint | None = None
        self._saver = saver
        self._integer_keys: dict[str, list[int]] = {}
        self._empty_dicts: list[Path] = []
        # Copied, since the trainer goes on while async_save runs.
        self._generators = global_generators.capture()
        self._status = Status(step, epoch, dict(metrics or {}), dict(labels or {}))

    def __reduce__(self) -> NoReturn:
        raise UsageError("a StorageWriter cannot move to another process: let async_save use its thread")

    if not hasattr(staging, "DefaultStager"):
        # Before it, async_save might save tensors in main memory while training went on changing them.
        should_synchronize_after_execute = _synchronize_after_execute = False

        def stage(self, state: Value) -> Value:
            return tree_map(_copy_to_cpu, state)

        def synchronize_staging(self) -> None:
            pass

        def close(self) -> None:
            pass

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise UsageError("leave out checkpoint_id: the Saver has the root, and numbers the checkpoints")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        state = caller_variable("_save_state_dict", "state_dict") or {}
        self._integer_keys, self._empty_dicts = integer_keys(state), list(empty_dicts(state))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._saver.ranks.world_size == 1:
            return plan
        return with_checksums(plan, caller_variable("_save_state_dict", "planner"))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        check_same_ranks(self._saver, len(plans))
        return from_one_replica(plans)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[storage.WriteResult]]:
        """Commits too, since the ranks do that together, and DCP calls finish on one."""
        try:
            self.saved = (
                session_of(self._saver)
                .save(
                    lambda: self._encode(plan, planner),
                    self._status,
                    background=False,
                )
                .result()
            )
        except Exception as error:
            # Logged as well as raised, for a future that nobody looks at.
            log.error("step %s was not saved: %s", self._status.step, error)
            raise
        done: Future[list[storage.WriteResult]] = Future()
        done.set_result([storage.WriteResult(item.index, 0, None) for item in plan.items])
        return done

    def _encode(self, plan: SavePlan, planner: SavePlanner) -> Encoded:
        blocks, document = _encode_plan(plan, planner, self._saver, self._integer_keys)
        document["values"]["generators"] = self._generators
        if self._empty_dicts and document["paths"]:
            document["empty_dicts"] = [
                [path, self._integer_keys.get(".".join(map(str, path)), [])] for path in self._empty_dicts
            ]
        return Encoded(blocks, json.dumps(document).encode(), drifts=plan.storage_data or {})

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        pass


def _copy_to_cpu(value: Value) -> Value:
    if isinstance(value, torch.Tensor) and value.device.type != "cpu":
        return value.to("cpu")
    return value.detach().clone() if type(value) is torch.Tensor else copy.deepcopy(value)


def check_same_ranks(saver: Saver, planned: int) -> None:
    """A Saver with fewer ranks would commit part of the model as if it were whole."""
    if planned != saver.ranks.world_size:
        raise UsageError(
            f"DCP has planned for {planned} rank(s), and the Saver has {saver.ranks.world_size}: make the "
            "Saver after init_process_group, and leave out no_dist and use_collectives"
        )


def _encode_plan(
    plan: SavePlan, planner: SavePlanner, saver: Saver, integers: dict[str, list[int]]
) -> tuple[Blocks, Node]:
    values: dict[str, Value] = {}
    opaque: dict[str, str] = {}
    tensors: list[tuple[WriteItem, torch.Tensor]] = []
    for item in plan.items:
        name = item.index.fqn
        if item.type is WriteItemType.BYTE_IO and _would_pickle(planner):
            assert isinstance(planner, DefaultSavePlanner)
            values[name] = planner.lookup_object(item.index)
            continue
        data = planner.resolve_data(item)
        if not isinstance(data, io.BytesIO):
            tensors.append((item, data))
        elif session_of(saver).allow_pickle:
            opaque[name] = encode_bytes(data.getvalue())
        else:
            raise UsageError(f"{type(planner).__name__} may have pickled {name}; pass allow_pickle=True")

    encoded = encode(values, saver.ranks, allow_pickle=session_of(saver).allow_pickle)
    described: dict[str, Node] = {}
    for item, tensor in tensors:
        assert item.tensor_data
        whole = item.tensor_data.size
        described[item.index.fqn] = {"dtype": name_of(tensor.dtype), "shape": list(whole)}
        if tensor.numel() > 0:
            encoded.blocks.add(item.index.fqn, _view_chunk(item, tensor), guess_role(item.index.fqn))
    paths = plan.planner_data if isinstance(planner, DefaultSavePlanner) and plan.planner_data else {}
    written = {*described, *values, *opaque}
    document: dict[str, Any] = {
        "dcp": FORMAT,
        "tensors": described,
        "values": json.loads(encoded.values),
        "bytes": opaque,
        # Rank 0 lists all that it has, which keeps the order of the keys.
        "paths": {name: path for name, path in paths.items() if name in written or saver.ranks.rank == 0},
    }
    if own := {name: integers[name] for name in document["paths"] if name in integers}:
        document["integer_keys"] = own
    return encoded.blocks, document


def _would_pickle(planner: SavePlanner) -> bool:
    """Reports whether the planner would only torch.save a value, so that JSON can take its place."""
    return isinstance(planner, DefaultSavePlanner) and all(
        getattr(type(planner), method) is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "transform_object")
    )


def _view_chunk(item: WriteItem, tensor: torch.Tensor) -> View:
    assert item.tensor_data
    try:
        chunk = KIND.view(tensor)
    except Unsupported as what:
        raise UsageError(f"{item.index.fqn} is {what}") from None
    if tensor.shape != item.tensor_data.size:
        chunk.form = chunk.form.as_shard(item.tensor_data.size, item.tensor_data.chunk.offsets)
    return chunk
