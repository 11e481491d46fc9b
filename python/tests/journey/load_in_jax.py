"""Loads the pre-trained head onto a mesh of two devices: ROOT NUMPY_FILE."""

import sys

import jax
import numpy as np

import ckpt

jax.config.update("jax_num_cpu_devices", 2)
by_row = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
state = {"model": {"lm_head.weight": jax.ShapeDtypeStruct((512, 128), "float32", sharding=by_row)}}
loaded = ckpt.Reader(sys.argv[1]).load(state, strict=False)
head = state["model"]["lm_head.weight"]
assert not loaded.missing and len(head.addressable_shards) == 2 and np.array_equal(head, np.load(sys.argv[2]))
