"""Gives the tensors of a model that was built on the meta device their memory, and takes it back."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..._arrays.dtensor import is_dtensor
from ..._arrays.lookup import derives_from
from ..._arrays.registry import can_be_weight, view
from ..._arrays.torch import is_lazy
from ..._arrays.view import Array, Unsupported
from .. import wrappers
from ..families import Names, optimizers_of
from ..modules import submodules
from ..object_kind import Surveyed
from ..plan import Plan
from ..values import Value
from .initial import held_tensors, initial_values

_ADVICE = "give it memory and its first values before the load"


@dataclass
class _Place:
    """Where the state holds a tensor. layers are the module that has it, and then those around that."""

    path: str
    tensor: Array
    layers: tuple[Value, ...] = ()
    attribute: str = ""


class MetaTensors:
    """Each stays the same object, so optimizers and tied weights follow."""

    def __init__(self, survey: Surveyed) -> None:
        self._survey = survey
        self._places: list[_Place] = []
        self._refusals: list[str] = []
        self._undo: list[Callable[[], object]] = []

    def allocate(self) -> None:
        """The memory holds garbage, until complete has seen to it that all of it will be filled."""
        if self._undo or "torch" not in sys.modules:
            return
        places = list(_places_on_meta(self._survey))
        refusals = [_refusal(place) for place in places]
        self._refusals = list(filter(None, refusals))
        self._places = [place for place, refusal in zip(places, refusals, strict=True) if not refusal]
        if not self._places:
            return
        placed = {id(place.tensor) for place in places} | set(map(id, self._survey.arrays.values()))
        self._refusals += [
            f"{path} is on the meta device, and no checkpoint holds it; {_ADVICE}"
            for path, tensor in _listed_on_meta(self._survey)
            if id(tensor) not in placed
        ]
        sharded = list(_sharded_parameters(self._survey))
        offloaded = {id(parameter.sharded_param) for parameter in sharded if parameter.offload_to_cpu}
        storages: dict[int, Value] = {}
        device = _device_for(self._survey)
        with sys.modules["torch"].inference_mode(False), sys.modules["torch"].no_grad():
            for key, tensor in {id(place.tensor): place.tensor for place in self._places}.items():
                new = _empty_like(tensor, "cpu" if key in offloaded else device, storages)
                _swap(tensor, new)
                self._undo.append(lambda tensor=tensor, new=new: _swap(tensor, new))  # type: ignore[misc]
            for parameter in sharded:
                self._pad(parameter)

    def _pad(self, parameter: Value) -> None:
        # private: FSDP would move a shard into padded memory at its next chance, which may be in mid-load
        before = parameter._sharded_param_data
        if before.is_meta:
            self._undo.append(lambda: setattr(parameter, "_sharded_param_data", before))
            parameter.reset_sharded_param()

    def complete(self, plan: Plan) -> None:
        """Makes the values that the plan leaves out, or adds a misfit for each tensor that has none."""
        plan.misfits += self._refusals
        if plan.misfits or not self._places:
            return
        filled = set(map(_memory_of, filter(can_be_weight, plan.filled)))
        by_layer: dict[int, list[_Place]] = {}
        for place in self._places:
            if _memory_of(place.tensor) not in filled:
                by_layer.setdefault(id(place.layers[0]) if place.layers else 0, []).append(place)
        for places in by_layer.values():
            wanted = {
                p.attribute: p.tensor for p in places if p.layers and _memory_of(p.tensor) not in filled
            }
            made = initial_values(places[0].layers, wanted, places[0].path) if wanted else {}
            for attribute, values in made.items():
                _put(wanted[attribute], values)
                filled.add(_memory_of(wanted[attribute]))
        for place in (place for places in by_layer.values() for place in places):
            if _memory_of(place.tensor) not in filled:
                how = ", or its module a reset_parameters() that sets it" if place.layers else ""
                plan.misfit(
                    place.path, f"is on the meta device, and the checkpoint does not fill it; {_ADVICE}{how}"
                )

    def release(self) -> None:
        """Puts them back on the meta device."""
        while self._undo:
            self._undo.pop()()

    def keep(self) -> None:
        self._undo, self._places = [], []


def _places_on_meta(survey: Surveyed) -> Iterator[_Place]:
    in_modules = set()
    for path, module in _modules_of(survey):
        layers: dict[str, tuple[Value, ...]] = {}
        for prefix, layer in submodules(module, path):
            around = layers.get(prefix) or layers.get(prefix.rpartition(".")[0], ())
            layers[prefix] = (layer, *around)
            for attribute, tensor in held_tensors(layer).items():
                # One that is computed from others, as under weight_norm, is computed anew for each use.
                if tensor.is_meta and tensor.is_leaf:
                    in_modules.add(id(tensor))
                    yield _Place(f"{prefix}.{attribute}", tensor, layers[prefix], attribute)
    others = dict(survey.arrays)
    for path, optimizer in optimizers_of(survey).items():
        others |= Names(survey, optimizer, path).parameters
    for path, tensor in others.items():
        if not getattr(tensor, "is_meta", False) or id(tensor) in in_modules:
            continue
        if survey.is_saved_by_itself(tensor) or survey.path_of(tensor) is None:
            yield _Place(path, tensor)


def _listed_on_meta(survey: Surveyed) -> Iterator[tuple[str, Array]]:
    """Yields the constants that layers keep in lists and dicts. Operations in place would skip them."""
    torch, seen = sys.modules["torch"], set()
    pending = [
        (f"{prefix}.{name}", value)
        for path, module in _modules_of(survey)
        for prefix, layer in submodules(module, path)
        for name, value in vars(layer).items()
    ]
    while pending:
        path, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{path}.{key}", item) for key, item in items]
        elif type(value) is torch.Tensor and value.is_meta and not value.requires_grad:
            yield path, value


def _modules_of(survey: Surveyed) -> Iterator[tuple[str, Value]]:
    for path, value in survey.objects.items():
        if derives_from(type(value), "torch.nn", "Module") and survey.is_saved_by_itself(value):
            yield path, value


def _refusal(place: _Place) -> str | None:
    tensor = place.tensor
    if any(hasattr(layer, "_hf_hook") for layer in place.layers):
        return (
            f"{place.path} is offloaded by Accelerate, which would put the old weights back; load before that"
        )
    if is_lazy(tensor) or not can_be_weight(tensor) or tensor.layout is not sys.modules["torch"].strided:
        return f"{place.path} is a {type(tensor).__qualname__} on the meta device; {_ADVICE}"
    return None


def _sharded_parameters(survey: Surveyed) -> Iterable[Value]:
    layers = {id(layer): layer for _, module in _modules_of(survey) for layer in module.modules()}
    groups = {id(group): group for layer in layers.values() for group in wrappers.fsdp_groups(layer)}
    return (parameter for group in groups.values() for parameter in group.fsdp_params)


def _device_for(survey: Surveyed) -> Value:
    """Returns the default device if the script has chosen one, and else the one that the state uses."""
    torch = sys.modules["torch"]
    devices = [torch.empty(0).device]
    for array in filter(can_be_weight, survey.arrays.values()):
        devices.append(torch.device(array.device_mesh.device_type) if is_dtensor(array) else array.device)
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _empty_like(tensor: Array, device: Value, storages: dict[int, Value]) -> Array:
    """Tensors that share memory on the meta device go on sharing it."""
    torch = sys.modules["torch"]
    if is_dtensor(tensor) or 0 in tensor.stride():
        new = torch.empty_like(tensor, device=device)
    else:
        old = tensor.untyped_storage()
        if id(old) not in storages:  # the old one is kept, so that no other gets its ID
            storages[id(old)] = (
                old,
                torch.empty(old.nbytes(), dtype=torch.uint8, device=device).untyped_storage(),
            )
        new = torch.empty(0, dtype=tensor.dtype, device=device)
        new.set_(storages[id(old)][1], tensor.storage_offset(), tensor.shape, tensor.stride())
    return new.requires_grad_(tensor.requires_grad)


def _swap(tensor: Array, other: Array) -> None:
    # private: swap_tensors swaps attributes too, and refuses an RNN's weights for their weak references
    sys.modules["torch"]._C._swap_tensor_impl(tensor, other)
    if is_dtensor(tensor):
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):  # setting them hands them to autograd
        if getattr(tensor, name) is not None:
            setattr(tensor, name, getattr(tensor, name))


def _memory_of(tensor: Array) -> object:
    """Is equal for the same elements. Unlike an address, it also tells empty shards apart."""
    try:
        local = view(tensor).array
    except Unsupported:
        return id(tensor)
    # private: a storage has no public identity
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()


def _put(tensor: Array, whole: Array) -> None:
    part = view(tensor)
    starts = part.form.offset or (0,) * whole.dim()
    box = (slice(start, start + length) for start, length in zip(starts, part.array.shape, strict=False))
    part.array.detach().copy_(whole.detach()[tuple(box)])
