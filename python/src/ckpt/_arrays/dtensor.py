"""Where a DTensor's local part lies in the whole, and which rank writes it."""

import importlib
import sys
import zlib
from collections.abc import Sequence

from .view import Array, DType, Shape, Unsupported, View, view


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def view_local(tensor: Array) -> View:
    """Describes this rank's part. It is a shard unless every placement is Replicate."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported("a DTensor with a Partial placement; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        raise Unsupported("a DTensor whose mesh does not include this rank")
    _check_is_one_box(tensor.placements)
    local = view(tensor._local_tensor)
    if not all(placement.is_replicate() for placement in tensor.placements):
        shape, offset = _locate(tensor.shape, tensor.device_mesh, tensor.placements)
        if shape != tuple(local.array.shape):
            raise Unsupported(
                f"a DTensor whose local shape is not the {list(shape)} that its placements give"
            )
        local.form = local.form.as_shard(tensor.shape, offset)
    return local


def _check_is_one_box(placements: Sequence[Array]) -> None:
    """FSDP over tensor parallelism strides a shard, and a later Shard makes it one box again."""
    for i, placement in enumerate(placements):
        is_strided = getattr(placement, "split_factor", 1) > 1
        if is_strided and not any(
            getattr(later, "dim", None) == placement.dim for later in placements[i + 1 :]
        ):
            raise Unsupported("a DTensor whose local part is not one block")


def _locate(whole: Shape, mesh: Array, placements: Sequence[Array]) -> tuple[Shape, Shape]:
    utils = importlib.import_module("torch.distributed.tensor._utils")
    shape, offset = utils.compute_local_shape_and_global_offset(whole, mesh, placements)
    return tuple(shape), tuple(offset) if all(shape) else (0,) * len(shape)


def mesh_ranks(tensor: Array) -> list[int]:
    ranks: list[int] = tensor.device_mesh.mesh.flatten().tolist()
    return ranks


def is_writer(tensor: Array, name: str) -> bool:
    """Picks one of the ranks that hold the same part. Going by name spreads the work."""
    mesh, choice = tensor.device_mesh, zlib.crc32(name.encode(errors="replace"))
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            choice, chosen = divmod(choice, mesh.size(dim))
            if mesh.get_coordinate()[dim] != chosen:
                return False
    return True


def empty_like(like: Array, dtype: DType, whole: Shape) -> Array:
    """Returns a DTensor that is placed as like is if it has that shape, and is else replicated."""
    torch, module = sys.modules["torch"], sys.modules["torch.distributed.tensor"]
    placements, shape = like.placements, like._local_tensor.shape
    if whole != tuple(like.shape):
        placements, shape = [module.Replicate() for _ in placements], whole
    local = torch.empty(shape, dtype=dtype, device=like.device)
    stride = torch.empty(whole, device="meta").stride()
    return module.DTensor.from_local(
        local, like.device_mesh, placements, shape=torch.Size(whole), stride=stride
    )
