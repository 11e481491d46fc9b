"""A model that ModelParallelStrategy has sharded.

That strategy saves and loads through folders of its own. For ckpt's checkpoints it is made to act as
any other does, so they have the same keys as on one device, with DTensors in place of tensors.
"""

import contextlib
from collections.abc import Iterator

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import Strategy

from .._arrays.dtensor import KIND as DTENSORS
from .._arrays.dtensor import is_dtensor
from .._arrays.registry import kind_of_tag, view
from .._arrays.torch import KIND as TENSORS
from .._arrays.torch import is_lazy
from .._arrays.view import LacksData, Role
from .._engine.load import Candidate
from .._errors import UsageError
from .._peers import Peers
from .._state import replicas
from .._state import wrappers as module_wrappers
from .._state.object_kind import Writer
from .._state.replicas import Replica
from .._state.replicated import OfFirstRank, Replicated
from .._state.trainers.model import parameters_by_name, plain_name
from .._state.trainers.wrappers import Wrappers
from .._state.values import Node, Value, child_path, children_of, items_of, tag_of

# WeightAveraging puts the average in state_dict, and the weights in training under the second key.
WEIGHTS = ("state_dict", "current_model_state")


class Shards:
    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer: Value = trainer
        self._strategy: Value = trainer.strategy
        self._model = trainer.lightning_module

    @property
    def data_ranks(self) -> int:
        """How many different batches a step has. Ranks that split tensors among them share one."""
        return int(self._strategy.distributed_sampler_kwargs["num_replicas"])

    def reshard(self) -> None:
        """After a validation, FSDP may have left whole parameters where the optimizer's shards belong."""
        for module in self._model.modules():
            if module_wrappers.fsdp_groups(module):
                module.reshard()  # type: ignore[operator]

    @contextlib.contextmanager
    def dumping_plainly(self) -> Iterator[None]:
        """The strategy's own way may gather the model, and steps an optimizer that has no state yet."""
        try:
            module_wrappers.check_shows_its_state(self._model, saves_unreduced=False)
        except LacksData as what:
            raise UsageError(f"the state cannot be saved: the model is {what}") from None
        strategy, plain = self._strategy, Wrappers()
        plain.around(strategy, "lightning_module_state_dict", lambda _: self._model.state_dict())
        plain.around(strategy, "optimizer_state", lambda _, each: Strategy.optimizer_state(strategy, each))
        try:
            yield
        finally:
            plain.remove()

    def load_plainly(self, wrappers: Wrappers) -> None:
        """The strategy's own methods do nothing, since it loads in place while it reads a folder."""
        strategy, connector = self._strategy, self._trainer._checkpoint_connector

        def load_weights(_: object, checkpoint: dict[str, Value], strict: bool = True) -> None:
            self._model.load_state_dict(checkpoint["state_dict"], strict=strict)

        def load_optimizers(_: object, checkpoint: dict[str, Value]) -> None:
            for optimizer, state in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)

        wrappers.around(strategy, "load_model_state_dict", load_weights)
        wrappers.around(strategy, "load_optimizer_state_dict", load_optimizers)
        # The lambda finds the method that is there by then.
        wrappers.add(
            connector, "restore_optimizers_and_schedulers", before=lambda: connector.restore_optimizers()
        )

    def check_replicas(self, peers: Peers, *, has_stepped: bool) -> None:
        """Refuses plain weights that differ by design, since one rank's stand for all. It is collective."""
        if has_stepped and self.data_ranks == 1:  # a GPU's sums may round otherwise on each rank
            return
        self.reshard()
        plain = [
            Replica(name, view(weight), Role.WEIGHTS, range(peers.world_size), Writer.ANY_RANK)
            for name, weight in parameters_by_name(self._model).items()
            if TENSORS.owns(type(weight)) and not (is_dtensor(weight) or is_lazy(weight))
        ]
        if differing := sorted(replicas.compare(plain, peers).differing):
            raise UsageError(
                f"the state cannot be saved: {differing[0]} differs among the ranks, and is not a DTensor; "
                "shard it in configure_model, or give it the same values on all ranks"
            )

    def mark_replicas(self, checkpoint: dict[str, Value]) -> dict[str, Value]:
        """What is not sharded of the weights and their optimizers is the same everywhere."""
        buffers, marked = self.buffers_in(checkpoint), {}
        for key, value in checkpoint["state_dict"].items():
            mark = OfFirstRank if key in buffers else Replicated
            marked[key] = value if is_dtensor(value) or not isinstance(value, torch.Tensor) else mark(value)
        optimizers = Replicated(checkpoint["optimizer_states"])
        return checkpoint | {"state_dict": marked, "optimizer_states": optimizers}

    def buffers_in(self, checkpoint: dict[str, Value]) -> dict[str, torch.Tensor]:
        """Nothing keeps these equal among the ranks, as DDP would."""
        weights = {plain_name(name) for name, _ in self._model.named_parameters(remove_duplicate=False)}
        return {
            key: value
            for key, value in checkpoint["state_dict"].items()
            if isinstance(value, torch.Tensor) and not is_dtensor(value) and plain_name(key) not in weights
        }

    def _sharded(self) -> dict[str, Value]:
        named = {plain_name(key): value for key, value in self._model.state_dict().items()}
        return {name: x for name, x in (named | parameters_by_name(self._model)).items() if is_dtensor(x)}

    def name_models(self, state: dict[str, Value]) -> dict[str, str]:
        """Returns, by the path of each DTensor of a hook or a callback, a weight that is sharded alike."""
        others = {key: value for key, value in state.items() if key not in ("state_dict", "optimizer_states")}
        tensors = dict(_dtensors_in(others, ""))
        weights = {name: _layout(weight) for name, weight in self._sharded().items()} if tensors else {}
        by_layout, names = {layout: name for name, layout in weights.items()}, {}
        for path, tensor in tensors.items():
            words, layout = plain_name(path).split("."), _layout(tensor)
            ends = (".".join(words[start:]) for start in range(len(words)))
            if name := next((end for end in ends if weights.get(end) == layout), by_layout.get(layout)):
                names[path] = name
            elif any(placement.is_shard() for placement in tensor.placements):
                raise UsageError(
                    f"the state cannot be saved: {path} is sharded as no weight is, so a load could not "
                    "make it; keep it in a buffer of the model, or save its full_tensor()"
                )
        return names

    def models_for(
        self, candidate: Candidate, state: Node, groups: list[list[list[str]]], named: dict[str, str]
    ) -> dict[Value, Value]:
        """Returns a tree like the stored one, of live tensors that show how to shard each stored tensor.

        groups has the names of each optimizer's parameters, and named is what name_models gave.
        """
        sharded = self._sharded()
        owners = {
            f"optimizer_states.{index}.state.{position}": sharded.get(name)
            for index, own in enumerate(groups)
            for position, name in enumerate(name for names in own for name in names)
        }

        def visit(node: Node, path: str, owner: Value) -> Value:
            kind = kind_of_tag(tag_of(node))
            if kind is None:
                children = children_of(node) or {}
                return {
                    k: visit(n, child_path(path, k), owners.get(path, owner)) for k, n in children.items()
                }
            if owner is not None:  # its moments lie as it does, and its counters do not
                stored = candidate.catalog().get(node[kind.tag])
                is_moment = stored and stored.shape and stored.shape == owner.shape
                return owner if is_moment or kind is DTENSORS else None
            key, _, name = path.partition(".")
            return sharded.get(plain_name(name) if key in WEIGHTS else named.get(path, ""))

        models: dict[Value, Value] = visit(state, "", None)
        return models


def _layout(tensor: Value) -> tuple[object, ...]:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _dtensors_in(value: Value, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Value]]:
    if is_dtensor(value):
        yield path, value
    elif id(value) not in within:  # one that holds itself is refused elsewhere
        for key, item in items_of(value) or ():
            yield from _dtensors_in(item, child_path(path, key), (*within, id(value)))
