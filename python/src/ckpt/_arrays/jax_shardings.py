"""JAX's shardings: which boxes they cut, and how to find a stored one again."""

import functools
import json
import sys
from collections.abc import Iterable
from typing import Any

from .view import Array, Shape, Unsupported

Sharding = Any
Device = Any
Box = tuple[Shape, Shape]  # offset and shape


@functools.lru_cache(maxsize=4096)
def boxes(sharding: Sharding, whole: Shape) -> dict[Box, list[Device]]:
    """Returns the devices of all processes that have each box."""
    found: dict[Box, list[Device]] = {}
    for device, index in sharding.devices_indices_map(whole).items():
        ranges = [range(length)[part] for part, length in zip(index, whole, strict=True)]
        found.setdefault((tuple(r.start for r in ranges), tuple(map(len, ranges))), []).append(device)
    return dict(sorted(found.items()))


@functools.lru_cache(maxsize=4096)
def local_boxes(sharding: Sharding, whole: Shape) -> dict[Box, list[Device]]:
    own = sharding.addressable_devices
    local = {box: [d for d in devices if d in own] for box, devices in boxes(sharding, whole).items()}
    return {box: devices for box, devices in local.items() if devices}


def chosen(array: Array) -> Sharding | None:
    """Returns None for an array that JAX is free to move."""
    return array.sharding if getattr(array, "committed", True) else None


@functools.lru_cache(maxsize=4096)
def describe(sharding: Sharding | None) -> str | None:
    if sharding is None or not hasattr(sharding, "spec"):
        return None
    return json.dumps([list(sharding.mesh.shape.items()), list(sharding.spec)], default=str)


def find(described: str | None, others: Iterable[Array]) -> Sharding | None:
    """Returns the sharding that was described, on the first mesh of others that has the same axes."""
    if described is None:
        return None
    axes, spec = json.loads(described)
    names = [name for name, _ in axes]
    meshes = (getattr(getattr(array, "sharding", None), "mesh", None) for array in others)
    jax = sys.modules["jax"]
    for mesh in meshes:
        if isinstance(mesh, jax.sharding.Mesh) and list(mesh.axis_names) == names:
            parts = (tuple(part) if isinstance(part, list) else part for part in spec)
            return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*parts))
    return None


def on_devices(sharding: Sharding | None) -> Sharding | None:
    """jax.eval_shape gives shardings whose mesh names no devices."""
    jax = sys.modules["jax"]
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    assert sharding is not None
    if sharding.mesh.empty:
        return None
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise Unsupported("sharded over an abstract mesh; load within jax.set_mesh, or name a real one")
    return jax.NamedSharding(mesh, sharding.spec)


def cuts_evenly(sharding: Sharding, whole: Shape) -> bool:
    if len(getattr(sharding, "spec", ())) > len(whole):
        return False
    try:
        sharding.shard_shape(whole)
    except ValueError:
        return False
    return True
