"""A stored JAX state loads for good. The archive is written if it is missing, and is never rewritten."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import ckpt

ARCHIVE = Path(__file__).parents[3] / "internal/testing/compat/testdata/format2/jax.zip"


def new_state(value):
    by_row = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    weights = jax.device_put(value * jnp.arange(8.0).reshape(4, 2), by_row)
    return {
        "params": {"w": weights},
        "by_number": {7: jnp.bfloat16(value)},
        "opt": jax.tree.map(lambda leaf: leaf + value, optax.adam(0.1).init(weights)),
        "key": jax.random.key(value),
    }


def test_golden_state_loads(tmp_path):
    if not ARCHIVE.exists():
        with ckpt.Saver(tmp_path) as saver:
            saver.save(new_state(3), step=1)
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", tmp_path)
        raise AssertionError(f"{ARCHIVE} was missing, and has been written")
    shutil.unpack_archive(ARCHIVE, tmp_path)
    state = new_state(0)
    ckpt.Reader(tmp_path).load(state)
    is_same = jax.tree.map(lambda a, b: a.dtype == b.dtype and bool((a == b).all()), state, new_state(3))
    assert jax.tree.all(is_same) and len(state["params"]["w"].addressable_shards) == 2
