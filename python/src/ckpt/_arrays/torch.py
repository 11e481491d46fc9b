"""PyTorch's tensors, on any device, and its dtypes, devices and sizes."""

import functools
import importlib
import io
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from . import cuda
from .array_kind import CHECKSUM_BYTES, CHECKSUM_PIECES, ArrayKind, Decoders
from .lookup import derives_from
from .memory import Memory
from .view import LIBRARY_NAMES, Array, Form, LacksData, Shape, Unsupported, View, form_of

DType = Any

_AT_ONCE = 1 << 22  # elements, where a temporary is needed


@functools.lru_cache(maxsize=4096)
def _form(dtype: DType, shape: Shape) -> Form:
    name = name_of(dtype)
    if name.startswith(("qint", "quint")):
        raise Unsupported("a quantized tensor")
    return form_of(name, dtype.itemsize, tuple(shape))


def name_of(dtype: DType) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> DType:
    torch = importlib.import_module("torch")
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"a tensor of {name}, which this PyTorch lacks")
    return dtype


def tensor_at(memory: Memory, position: int, view: View) -> Array:
    """Returns a tensor over the memory, of the view's shape and stored type. The view must not be empty."""
    torch = sys.modules["torch"]
    data = torch.frombuffer(memory.bytes_at(position, view.form.size), dtype=torch.uint8)
    dtype = view.array.dtype if view.form.packed else getattr(torch, LIBRARY_NAMES[view.form.dtype])
    return data.view(dtype).view(view.array.shape)


class TorchKind(ArrayKind):
    tag, library, holds_weights = "$tensor", "torch", True
    decoders: ClassVar[Decoders] = {
        "$torch_dtype": dtype_named,
        "$torch_device": lambda text: importlib.import_module("torch").device(text),
        "$torch_size": lambda numbers: importlib.import_module("torch").Size(numbers),
    }

    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch", "Tensor") and not is_wrapper_class(cls)

    def view(self, array: Array) -> View:
        torch, is_cpu = sys.modules["torch"], array.is_cpu
        if not is_cpu and array.is_meta:
            raise LacksData("a tensor on the meta device, which has no data")
        if type(array) is not torch.Tensor:
            _check_subclass(array)
        if array.layout is not torch.strided or array.is_nested:
            raise Unsupported("a sparse or nested tensor")
        form = _form(array.dtype, array.shape)
        if is_cpu and array.is_contiguous() and not array.is_conj() and not array.is_neg():
            return View(array, form, array.data_ptr(), None, True)
        strides = array.stride()
        repeats = 0 in strides and any(
            step == 0 and length > 1 for step, length in zip(strides, array.shape, strict=True)
        )
        layout = array.device, strides, array.is_conj(), array.is_neg()
        return View(array, form, array.data_ptr(), layout, not repeats)

    def empty(self, dtype: str, shape: Shape, like: Array | None) -> Array:
        torch = importlib.import_module("torch")
        if like is not None and tuple(like.shape) == shape and like.layout is torch.strided:
            # Fused optimizers need the parameter's strides.
            return torch.empty_like(like, dtype=dtype_named(dtype))
        return torch.empty(shape, dtype=dtype_named(dtype), device="cpu" if like is None else like.device)

    def copy(self, memory: Memory, blocks: Sequence[tuple[View, int]], *, to_memory: bool) -> None:
        on_gpu: list[tuple[Array, Array]] = []
        # Inference mode may write to any tensor, and records no gradients.
        with sys.modules["torch"].inference_mode():
            for view, position in blocks:
                array, shared = view.array, tensor_at(memory, position, view)
                target, source = (shared, array) if to_memory else (array, shared)
                if array.is_cuda:
                    memory.pin(array.device)
                    on_gpu.append((target, source))
                else:
                    target.copy_(source)
            cuda.copy(on_gpu, memory.streams)

    def checksums(self, arrays: Sequence[Array]) -> list[bytes]:
        torch, pieces = sys.modules["torch"], list(map(_checksum, arrays))
        on_host: dict[object, io.BytesIO] = {}
        for device in {piece.device for piece in pieces}:  # one wait for each
            joined = torch.cat([piece for piece in pieces if piece.device == device])
            on_host[device] = io.BytesIO(bytes(joined.tolist()))
        return [on_host[piece.device].read(len(piece)) for piece in pieces]

    def part(self, array: Array, box: Iterable[slice]) -> Array:
        return super().part(array.detach(), box)

    def largest_finite(self, memory: Memory, view: View, position: int) -> float:
        parts = tensor_at(memory, position, view).reshape(-1).split(_AT_ONCE)
        wide = (part.float() if part.itemsize == 1 else part for part in parts)
        return max(float(part.abs().nan_to_num_(0, 0).max()) for part in wide)

    def assign(self, array: Array, values: Array | float) -> None:
        with sys.modules["torch"].no_grad():
            if getattr(values, "shape", None):
                array.copy_(values)
            else:
                array.fill_(float(values))

    def note_filled(self, arrays: Sequence[Array]) -> None:
        """Autograd and weight caches go by a tensor's version, which a raw copy leaves as it was."""
        sys.modules["torch"].autograd.graph.increment_version(arrays)

    def set_aside(self, array: Array) -> Callable[[], Array]:
        aside, device = array.detach().to("cpu", copy=True), array.device
        return lambda: aside.to(device)

    def outlines(self, arrays: Collection[Array]) -> list[object]:
        return list(map(outline, arrays))

    def replace(self, old: Array, new: Array) -> Array:
        if not old.requires_grad:
            return new
        old.grad, old.data = None, new  # an optimizer refers to it
        return old

    def footprint(self, array: Array) -> tuple[int, object | None]:
        return array.nbytes, array.device if array.is_cuda else None

    def encode_scalar(self, value: Any) -> dict[str, Any] | None:  # noqa: ANN401
        if derives_from(type(value), "torch", "dtype"):
            return {"$torch_dtype": name_of(value)}
        if derives_from(type(value), "torch", "device"):
            return {"$torch_device": str(value)}
        if derives_from(type(value), "torch", "Size"):
            return {"$torch_size": list(value)}
        return None


def is_wrapper_class(cls: type) -> bool:
    """Its tensors hold no data themselves, and name the tensors that do."""
    return hasattr(cls, "__tensor_flatten__")


def is_lazy(value: object) -> bool:
    return derives_from(type(value), "torch.nn.parameter", "UninitializedTensorMixin")


def is_meta(value: object) -> bool:
    return derives_from(type(value), "torch", "Tensor") and bool(value.is_meta)  # type: ignore[attr-defined]


def outline(tensor: Array) -> object:
    try:
        return tensor.shape, tensor.dtype
    except RuntimeError:  # a lazy or nested one has no shape
        return "no shape"


def _checksum(tensor: Array) -> Array:
    torch = sys.modules["torch"]
    # private: values() wants it coalesced
    dense = (
        (tensor._values() if tensor.is_sparse else tensor).detach().resolve_conj().resolve_neg().contiguous()
    )
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    whole = len(data) - len(data) % CHECKSUM_BYTES
    if not whole:
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    sums = data[:whole].view(torch.int64).view(CHECKSUM_PIECES, -1).sum(1).view(torch.uint8)
    return sums if whole == len(data) else torch.cat([sums, data[whole:]])


def plain_part(tensor: Array) -> Array | None:
    """Returns the dense tensor that holds this process's values, if there is one."""
    local: Array = getattr(tensor, "_local_tensor", tensor)  # private: to_local goes through autograd
    is_plain = not (is_wrapper_class(type(local)) or is_lazy(local) or local.is_meta or local.is_nested)
    return local if is_plain and local.layout is sys.modules["torch"].strided else None


def address_of(tensor: Array) -> int:
    """Returns that of its View, or 0."""
    local = plain_part(tensor)
    return 0 if local is None else int(local.data_ptr())


def count_not_finite(tensors: Iterable[Array]) -> Iterator[tuple[int, int, int]]:
    """Yields how many of each tensor's values are NaN, how many are infinite, and how many it has."""
    for tensor in tensors:
        local = plain_part(tensor)
        can_sum = local is not None and local.is_floating_point() and local.dtype.itemsize > 1
        if local is None or not can_sum or math.isfinite(local.detach().sum()):
            yield 0, 0, 0
        else:
            yield int(local.isnan().sum()), int(local.isinf().sum()), local.numel()


def _check_subclass(tensor: Array) -> None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a lazy parameter that is not initialized")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(f"a {type(tensor).__qualname__}, whose data is not its own")


KIND = TorchKind()
