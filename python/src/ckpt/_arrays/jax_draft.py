"""Makes a JAX array of the parts that a load has read."""

import importlib
import sys
from collections.abc import Sequence

from . import jax_shardings as shardings
from .immutable import Draft
from .jax_shardings import Device, Sharding
from .numpy import KIND as NUMPY
from .view import Array, LacksData, Shape


class JaxDraft(Draft):
    """For keys, shape and dtype are those of their data. Without a sharding, JAX may move the array."""

    def __init__(
        self, shape: Shape, dtype: object, sharding: Sharding | None, key: object, is_weak: bool
    ) -> None:
        numpy = sys.modules["numpy"]
        self._shape, self._dtype, self._sharding = shape, dtype, sharding
        self._key, self._is_weak = key, is_weak
        whole = {((0,) * len(shape), shape): [None]}
        self._boxes = whole if sharding is None else shardings.local_boxes(sharding, shape)
        self.views = [NUMPY.view(numpy.empty(part, dtype)) for _, part in self._boxes]
        for view, (offset, part) in zip(self.views, self._boxes, strict=True):
            if part != shape:
                view.form = view.form.as_shard(shape, offset)

    def start_from(self, array: Array) -> None:
        if not hasattr(array, "addressable_shards"):
            raise LacksData("abstract, and so has no values for the elements that the checkpoint lacks")
        array = array if self._key is None else sys.modules["jax"].random.key_data(array)
        parts = {shard.device: shard.data for shard in array.addressable_shards}
        for view, devices in zip(self.views, self._boxes.values(), strict=True):
            view.array[...] = array if devices[0] is None else parts[devices[0]]

    def build(self, parts: Sequence[Array]) -> Array:
        jax, sharding = sys.modules["jax"], self._sharding
        with jax.set_mesh(None):
            if sharding is None:
                array = _copy_to(parts[0], None)
            else:
                pieces = [
                    _copy_to(
                        part, jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
                    )
                    for part, devices in zip(parts, self._boxes.values(), strict=True)
                    for device in devices
                ]
                array = jax.make_array_from_single_device_arrays(
                    self._shape, sharding, pieces, dtype=self._dtype
                )
            if self._key is not None:
                return jax.random.wrap_key_data(array, impl=self._key)
            if self._is_weak:  # it decides the type of all that is computed from the array
                lax = importlib.import_module("jax._src.lax.lax")  # private: no public call makes one weak
                return lax._convert_element_type(array, self._dtype, weak_type=True)
        return array

    def wait(self, array: Array) -> None:
        array.block_until_ready()


def _copy_to(part: Array, place: Device | None) -> Array:
    """On a CPU, device_put may only borrow a NumPy array's memory, whatever may_alias says.

    It does copy a JAX array. The copy is JAX's own, so a donation can reuse it.
    """
    jax = sys.modules["jax"]
    array = jax.device_put(part, place)
    if part.size and next(iter(array.devices())).platform == "cpu":
        borrowed = part.__array_interface__["data"][0]
        if array.unsafe_buffer_pointer() == borrowed:
            array = jax.device_put(array, may_alias=False)
    return array
