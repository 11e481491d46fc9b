"""Asks a layer's own code for the first values of its tensors, without changing the layer."""

import contextlib
import inspect
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence

from ... import _peers
from ..._arrays.view import Array
from ..._errors import log
from ..values import Value


def held_tensors(layer: Value) -> dict[str, Array]:
    """Returns a layer's own parameters, buffers and plain attributes that are tensors."""
    tensor = sys.modules["torch"].Tensor
    return {
        name: value for table in _tables(layer) for name, value in table.items() if isinstance(value, tensor)
    }


def _tables(layer: Value) -> list[dict[str, Value]]:
    # private: only these hold the very objects
    return [vars(layer), layer._parameters, layer._buffers]


def initial_values(layers: Sequence[Value], wanted: dict[str, Array], path: str) -> dict[str, Array]:
    """Returns a whole tensor for each wanted attribute of layers[0] that its code sets in full.

    The other layers are those around it, the nearest first. Ranks get the same values.
    """
    device = next(iter(wanted.values())).device
    made = _run(layers, device, path, 0)
    # Whole numbers have no NaN, so what is not set shows by starting from two others.
    again = made if all(t.is_floating_point() for t in wanted.values()) else _run(layers, device, path, 1)

    def is_set(name: str) -> bool:
        first, second = made.get(name), again.get(name)
        if first is None or second is None or first.is_meta or first.shape != wanted[name].shape:
            return False
        return not first.isnan().any() and (first is second or first.equal(second))

    return {name: made[name] for name in wanted if is_set(name)}


def _run(layers: Sequence[Value], device: Value, path: str, unset_whole: int) -> dict[str, Array]:
    torch, layer = sys.modules["torch"], layers[0]
    gpus = [device] if device.type == "cuda" else []
    with _standing_in(layer, device, unset_whole), torch.no_grad(), torch.device(device):
        # Ranks are often seeded differently, and must still hold parts of one tensor.
        with torch.random.fork_rng(gpus) if _peers.world_size() else contextlib.nullcontext():
            if _peers.world_size():
                _seed(device, zlib.crc32(path.encode(errors="replace")))
            for initialize in _initializers(layers):
                try:
                    initialize()
                except Exception as error:  # noqa: BLE001 (it is the model's code, and the load then names the tensor)
                    log.warning("the code that gives %s its first values has failed: %r", path, error)
                    return {}
        return held_tensors(layer)


def _seed(device: Value, seed: int) -> None:
    torch = sys.modules["torch"]
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _initializers(layers: Sequence[Value]) -> Iterator[Callable[[], object]]:
    """Yields them in the order in which building the model runs them."""
    layer = layers[0]
    # private: these two are conventions, of PyTorch's attention and of Transformers
    if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
        yield reset
    if hasattr(layer, "rope_init_fn") and hasattr(layer, "original_inv_freq"):
        yield lambda: _make_rotary_table(layer)
    functions = (getattr(around, "_init_weights", None) for around in layers)
    if initialize := next(filter(_takes_a_layer, functions), None):
        yield lambda: initialize(layer)


def _takes_a_layer(function: Value) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _make_rotary_table(layer: Value) -> None:
    """Before its release 5, Transformers makes it only in the constructor."""
    layer.inv_freq = layer.original_inv_freq = layer.rope_init_fn(layer.config, layer.inv_freq.device)[0]


@contextlib.contextmanager
def _standing_in(layer: Value, device: Value, unset_whole: int) -> Iterator[None]:
    """Swaps the layer's tensors for whole ones that are not set, and its sublayers' for meta ones."""
    torch = sys.modules["torch"]
    tables = [(part, table, dict(table)) for part in layer.modules() for table in _tables(part)]
    try:
        for part, table, before in tables:
            for name, old in before.items():
                if isinstance(old, torch.Tensor):
                    unset = math.nan if old.is_floating_point() or old.is_complex() else unset_whole
                    new = torch.full(
                        old.shape, unset, dtype=old.dtype, device=device if part is layer else "meta"
                    )
                    is_parameter = isinstance(old, torch.nn.Parameter)
                    table[name] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
        yield
    finally:
        for _, table, before in tables:
            table.clear()
            table.update(before)
