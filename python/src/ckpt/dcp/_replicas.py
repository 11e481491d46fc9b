"""Compares the replicas that DCP takes to be equal, through the plans that it gathers anyway."""

import collections
import dataclasses

from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType

from .._arrays.dtensor import is_dtensor
from .._arrays.registry import checksums
from .._arrays.torch import KIND
from .._arrays.view import Array, Role
from .._state import replicas
from .._state.roles import guess_role


def with_checksums(plan: SavePlan, planner: SavePlanner | None) -> SavePlan:
    """Adds those of the items that another rank may hold too."""
    if not isinstance(planner, DefaultSavePlanner):
        return plan
    tensors = {
        item.index: planner.lookup_object(item.index) for item in plan.items if _may_be_replica(item, planner)
    }
    return dataclasses.replace(
        plan, storage_data=dict(zip(tensors, checksums(list(tensors.values())), strict=True))
    )


def _may_be_replica(item: WriteItem, planner: DefaultSavePlanner) -> bool:
    value: Array = planner.state_dict.get(item.index.fqn)
    if is_dtensor(value):
        return any(placement.is_replicate() for placement in value.placements)
    return item.type is WriteItemType.TENSOR and KIND.owns(type(value))


def from_one_replica(plans: list[SavePlan]) -> list[SavePlan]:
    """Where replicas differ, it moves items to the ranks of one real replica. Each plan gets the drifts."""
    held: dict[MetadataIndex, dict[int, bytes]] = collections.defaultdict(dict)
    for rank, plan in enumerate(plans):
        for index, checksum in (plan.storage_data or {}).items():
            held[index][rank] = checksum
    variants = [(index.fqn, by_rank) for index, by_rank in held.items() if len(set(by_rank.values())) > 1]
    comparison = replicas.judge(
        [variant for variant in variants if guess_role(variant[0]) is not Role.OTHER],
        [variant for variant in variants if guess_role(variant[0]) is Role.OTHER],
    )
    items: list[list[WriteItem]] = [[] for _ in plans]
    for rank, plan in enumerate(plans):
        for item in plan.items:
            is_unsure = item.index in held and (comparison.outvoted or item.index.fqn in comparison.differing)
            items[comparison.first_in_majority(list(held[item.index])) if is_unsure else rank].append(item)
    return [
        dataclasses.replace(plan, items=own, storage_data=comparison.drifts)
        for plan, own in zip(plans, items, strict=True)
    ]
