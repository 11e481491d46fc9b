"""PyTorch's DTensors: where a local part lies in the whole, and which ranks hold it."""

import importlib
import sys
from collections.abc import Sequence

from .array_kind import DistributedKind
from .lookup import derives_from
from .torch import TorchKind, dtype_named, is_wrapper_class
from .view import Array, Shape, Unsupported, View


class DTensorKind(TorchKind, DistributedKind):
    tag = "$dtensor"

    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.distributed.tensor", "DTensor")

    def view(self, array: Array) -> View:
        """The part is a shard unless every placement is Replicate."""
        if any(placement.is_partial() for placement in array.placements):
            raise Unsupported("a DTensor with a Partial placement; redistribute it first")
        if array.device_mesh.get_coordinate() is None:
            raise Unsupported("a DTensor whose mesh does not include this rank")
        _check_is_one_box(array.placements)
        local = super().view(_local(array))
        if not all(placement.is_replicate() for placement in array.placements):
            shape, offset = _locate(array.shape, array.device_mesh, array.placements)
            if shape != tuple(local.array.shape):
                raise Unsupported(
                    f"a DTensor whose local shape is not the {list(shape)} that its placements give"
                )
            local.form = local.form.as_shard(array.shape, offset)
        return local

    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        """The result is replicated if like has another shape, and a plain tensor without like."""
        if like is None:
            return super().empty(dtype, shape, None)
        # from_local would move the part to the mesh's device, which FSDP's CPU offload has no room on.
        if shape == tuple(like.shape):
            return sys.modules["torch"].empty_like(like, dtype=dtype_named(dtype))
        return like.new_empty(shape, dtype=dtype_named(dtype))

    def footprint(self, array: Array) -> tuple[int, object | None]:
        return super().footprint(_local(array))

    def ranks(self, array: Array) -> list[int]:
        return list(array.device_mesh.mesh.flatten().tolist())

    def holders(self, array: Array) -> list[int]:
        mesh = array.device_mesh
        places = zip(array.placements, mesh.get_coordinate(), strict=True)
        same_part = tuple(slice(None) if placement.is_replicate() else at for placement, at in places)
        return sorted(mesh.mesh[same_part].flatten().tolist())


def is_dtensor(value: object) -> bool:
    return KIND.owns(type(value))


def _local(tensor: Array) -> Array:
    """A weight that FSDP gathers in float8 is a wrapper around the plain one."""
    local = tensor._local_tensor  # private: to_local would go through autograd
    if is_wrapper_class(type(local)):
        inner = [getattr(local, name) for name in local.__tensor_flatten__()[0]]
        whole = [part for part in inner if (part.shape, part.dtype) == (local.shape, local.dtype)]
        return whole[0] if len(whole) == 1 else local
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
    utils = importlib.import_module(
        "torch.distributed.tensor._utils"
    )  # private: no public call gives offsets
    shape, offset = utils.compute_local_shape_and_global_offset(whole, mesh, placements)
    return tuple(shape), tuple(offset) if all(shape) else (0,) * len(shape)


KIND = DTensorKind()
