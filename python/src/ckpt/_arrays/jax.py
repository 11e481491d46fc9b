"""JAX's arrays and typed keys, on any devices, and the abstract ones that a load can fill in."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import jax_shardings as shardings
from .array_kind import CHECKSUM_BYTES, CHECKSUM_PIECES
from .immutable import Draft, ImmutableKind, Piece
from .jax_draft import JaxDraft
from .lookup import derives_from
from .memory import Memory
from .numpy import KIND as NUMPY
from .numpy import array_at, dtype_named, form_for
from .view import Array, Form, LacksData, Shape, Unsupported, View

DType = Any

_IN_FLIGHT = 1 << 30  # bytes on their way from devices


class JaxKind(ImmutableKind):
    tag, library = "$jax", "jax"

    def owns(self, cls: type) -> bool:
        return derives_from(cls, "jax", "Array") or derives_from(cls, "jax", "ShapeDtypeStruct")

    def view(self, array: Array) -> View:
        shape, dtype = _data_outline(array)
        return View(array, form_for(dtype, shape), 0, "pieces", False)

    def pieces(self, array: Array) -> list[Piece]:
        _check_has_data(array)
        data = sys.modules["jax"].random.key_data(array) if _key_of(array.dtype) else array
        sharding, whole = data.sharding, data.shape
        if getattr(getattr(sharding, "spec", None), "unreduced", None):
            raise LacksData("an array with sums that are not reduced; reshard it first")
        if len(sharding.device_set) == 1 and data.is_fully_addressable:
            return [Piece({0: _view_of_part(data, form_for(data.dtype, whole))}, [])]
        parts = {shard.device: shard.data for shard in data.addressable_shards}
        pieces = []
        for (offset, shape), devices in shardings.local_boxes(sharding, whole).items():
            form = form_for(data.dtype, shape)
            form = form if shape == whole else form.as_shard(whole, offset)
            holders = {device.process_index for device in shardings.boxes(sharding, whole)[offset, shape]}
            copies = {device.id: _view_of_part(parts[device], form) for device in devices}
            pieces.append(Piece(copies, [] if data.is_fully_addressable else sorted(holders)))
        return pieces

    def ranks(self, array: Array) -> list[int]:
        sharding = array.sharding
        return [] if sharding.is_fully_addressable else _processes_of(sharding)

    def notes(self, array: Array) -> dict[str, Any]:
        key = _key_of(array.dtype)
        notes: dict[str, Any] = {"key": str(key[0])} if key else {"weak": array.weak_type}
        notes["sharding"] = self.placement(array)
        return {name: note for name, note in notes.items() if note}

    def placement(self, array: Array) -> str | None:
        return shardings.describe(getattr(array, "sharding", None))

    def draft(
        self,
        like: Array | None,
        node: dict[str, Any],
        stored: tuple[str, Shape] | None,
        others: Iterable[Array] | None,
    ) -> Draft:
        jax = importlib.import_module("jax")
        if stored:
            shape, dtype, key = stored[1], dtype_named(stored[0]), node.get("key")
            _check_is_known(key)
        else:
            assert like is not None
            (shape, dtype), key = _data_outline(like), (_key_of(like.dtype) or [None])[0]
            if key is not None and node.get("key", str(key)) != str(key):
                raise Unsupported(f"a key of {key} here, and of {node['key']} in the checkpoint")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Unsupported(f"{dtype}, which JAX would narrow; set jax_enable_x64")
        choices = [] if others is None else [shardings.find(node.get("sharding"), others)]
        choices += [] if like is None else [shardings.on_devices(shardings.chosen(like))]
        sharding = next((s for s in choices if s is not None and shardings.cuts_evenly(s, shape)), None)
        if sharding is None and not stored and choices[-1] is not None:
            raise Unsupported(f"of shape {list(shape)}, which its sharding does not cut evenly")
        return JaxDraft(
            shape,
            dtype,
            sharding,
            key,
            node.get("weak", False) and jax.dtypes.issubdtype(dtype, jax.numpy.number),
        )

    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        """It is for a reader that wants values in main memory."""
        return NUMPY.empty(dtype, shape, None)

    def copy(self, memory: Memory, blocks: Sequence[tuple[View, int]], *, to_memory: bool) -> None:
        started, ahead = 0, 0
        for view, position in blocks:
            while started < len(blocks) and ahead < _IN_FLIGHT:
                blocks[started][0].array.copy_to_host_async()
                started, ahead = started + 1, ahead + blocks[started][0].form.size
            array_at(memory, position, view)[...] = sys.modules["numpy"].asarray(view.array)
            ahead -= view.form.size

    def checksums(self, arrays: Sequence[Array]) -> list[bytes]:
        jax, numpy = sys.modules["jax"], sys.modules["numpy"]
        with jax.set_mesh(None):
            is_summed = [not _is_in_main_memory(array) and _can_sum(array) for array in arrays]
            sums = [_jitted(_sums)(a) if summed else a for a, summed in zip(arrays, is_summed, strict=True)]
        return [
            numpy.asarray(each).tobytes() if summed else NUMPY.checksums([numpy.asarray(each)])[0]
            for each, summed in zip(sums, is_summed, strict=True)
        ]

    def count_not_finite(self, array: Array) -> tuple[int, int, int]:
        jax = sys.modules["jax"]
        is_float = not _key_of(array.dtype) and jax.dtypes.issubdtype(array.dtype, jax.numpy.floating)
        if not (is_float and has_data(array)):
            return 0, 0, 0
        parts = [next(iter(piece.copies.values())).array for piece in self.pieces(array)]
        with jax.set_mesh(None):
            counts = [_jitted(_count)(part).tolist() for part in parts]
        return sum(c[0] for c in counts), sum(c[1] for c in counts), sum(part.size for part in parts)

    def set_aside(self, array: Array) -> Callable[[], Array]:
        return lambda: array

    def footprint(self, array: Array) -> tuple[int, object | None]:
        shape, dtype = _data_outline(array)
        sharding = getattr(array, "sharding", None) if has_data(array) else None
        parts = [shape] if sharding is None else [part for _, part in shardings.local_boxes(sharding, shape)]
        return sum(map(math.prod, parts)) * dtype.itemsize, None


def has_data(array: Array) -> bool:
    try:
        _check_has_data(array)
    except LacksData:
        return False
    return True


def _check_has_data(array: Array) -> None:
    jax = sys.modules["jax"]
    if isinstance(array, jax.ShapeDtypeStruct):
        raise LacksData("an abstract array, which has no data; with nothing to load, initialize it")
    if isinstance(array, jax.core.Tracer):
        raise LacksData("being traced; save outside of jax.jit")
    if array.is_deleted():
        raise LacksData("an array that was donated or deleted; put each step's results in the state")


def _check_is_known(key: str | None) -> None:
    jax = sys.modules["jax"]
    if key is not None:
        try:
            jax.eval_shape(lambda: jax.random.key(0, impl=key))
        except ValueError:
            raise Unsupported(f"a key of {key}, which a load cannot make; make it before the load") from None


@functools.cache
def _key_of(dtype: DType) -> tuple[object, Shape] | None:
    """Returns a typed key's implementation and the shape of its data, and None for any other type."""
    jax = sys.modules["jax"]
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return None
    found = []

    def look(key: Array) -> Array:
        found.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(look, jax.ShapeDtypeStruct((), dtype)).shape
    return found[0], shape


def _data_outline(array: Array) -> tuple[Shape, DType]:
    key = _key_of(array.dtype)
    return ((*array.shape, *key[1]), dtype_named("uint32")) if key else (array.shape, array.dtype)


@functools.lru_cache(maxsize=4096)
def _processes_of(sharding: shardings.Sharding) -> list[int]:
    return sorted({device.process_index for device in sharding.device_set})


def _is_in_main_memory(part: Array) -> bool:
    return bool(next(iter(part.sharding.device_set)).platform == "cpu")


def _view_of_part(part: Array, form: Form) -> View:
    """It keeps no NumPy array, which would stop JAX from reusing the memory of a donation."""
    if _is_in_main_memory(part):
        host = sys.modules["numpy"].asarray(part)  # this waits for the step
        address = host.__array_interface__["data"][0]
        if host.flags.c_contiguous and address == part.unsafe_buffer_pointer():
            return View(part, form, address, None, False)
    return View(part, form, 0, "device", False)


@functools.cache
def _jitted(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    jitted: Callable[[Array], Array] = sys.modules["jax"].jit(function)
    return jitted


def _can_sum(part: Array) -> bool:
    form = form_for(part.dtype, part.shape)
    return form.size >= CHECKSUM_BYTES and not form.packed and form.dtype not in ("BOOL", "C64")


def _sums(part: Array) -> Array:
    """Devices may lack 64-bit words, so each piece gets two sums of 32 bits."""
    jax = sys.modules["jax"]
    jnp = jax.numpy
    words = jax.lax.bitcast_convert_type(part, f"uint{8 * min(part.dtype.itemsize, 4)}").reshape(-1)
    words = jnp.pad(words.astype("uint32"), (0, -words.size % (2 * CHECKSUM_PIECES)))
    return words.reshape(CHECKSUM_PIECES, 2, -1).sum(2, dtype="uint32")


def _count(part: Array) -> Array:
    jnp = sys.modules["jax"].numpy
    return jnp.stack([jnp.isnan(part).sum(), jnp.isinf(part).sum()])


KIND = JaxKind()
