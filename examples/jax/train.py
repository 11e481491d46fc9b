"""Trains a Flax model with Optax, sharded over all devices. Kill it, and run it again.

JAX_NUM_CPU_DEVICES=2 python examples/jax/train.py runs/jax

For several processes, call jax.distributed.initialize before main.
"""

import argparse
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckpt

FEATURES, BATCH = 8, 16
OPTIMIZER = optax.adamw(optax.cosine_decay_schedule(0.01, 1000))


class Network(nn.Module):
    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hidden = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(32)(inputs)))
        return nn.Dense(1)(hidden)


class Rows:
    """A loader is any iterable. This one shuffles anew in each epoch, alike on all processes."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)
        self.rows = self.generator.standard_normal((7 * BATCH, FEATURES), np.float32)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.generator.permutation(self.rows).reshape(-1, BATCH, FEATURES))


def start() -> TrainState:
    params = Network().init(jax.random.key(0), np.ones((1, FEATURES), np.float32))["params"]
    train: TrainState = TrainState.create(apply_fn=Network().apply, params=params, tx=OPTIMIZER)
    return train


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(train: TrainState, key: jax.Array, inputs: jax.Array) -> tuple[TrainState, jax.Array]:
    key, dropout = jax.random.split(key)

    def loss(params: optax.Params) -> jax.Array:
        outputs: jax.Array = train.apply_fn({"params": params}, inputs, rngs={"dropout": dropout})
        return ((outputs - inputs.sum(1, keepdims=True)) ** 2).mean()

    return train.apply_gradients(grads=jax.grad(loss)(train.params)), key


def spread(train: TrainState, mesh: Mesh) -> TrainState:
    """Cuts each matrix by rows, and replicates the rest."""

    def place(leaf: jax.typing.ArrayLike) -> jax.Array:
        spec = PartitionSpec("data") if np.ndim(leaf) == 2 else PartitionSpec()
        return jax.make_array_from_callback(
            np.shape(leaf), NamedSharding(mesh, spec), np.asarray(leaf).__getitem__
        )

    spread_out: TrainState = jax.tree.map(place, train)
    return spread_out


def main(root: str, total: int) -> None:
    mesh = Mesh(np.array(jax.devices()), "data")
    batches = ckpt.Batches(Rows())
    state: dict[str, Any] = {"train": spread(start(), mesh), "key": jax.random.key(1), "data": batches}

    with ckpt.Saver(root, keep=ckpt.Keep(last=3)) as saver:
        steps = saver.steps(state, total, every=10)
        print("starting at step", steps.step, flush=True)
        for _ in steps:
            rows = next(batches)
            by_row = NamedSharding(mesh, PartitionSpec("data"))
            inputs = jax.make_array_from_callback(rows.shape, by_row, rows.__getitem__)
            state["train"], state["key"] = train_step(state["train"], state["key"], inputs)

    shards = [shard.data for leaf in jax.tree.leaves(state["train"]) for shard in leaf.addressable_shards]
    print(
        "digest", hashlib.sha256(b"".join(np.asarray(shard).tobytes() for shard in shards)).hexdigest()[:16]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    main(options.root, options.steps)
