"""What the tests of JAX share."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ckpt


def sharded(*spec, shape=(2, 2), devices=None):
    return NamedSharding(
        Mesh(np.array(devices or jax.devices()).reshape(shape), ("x", "y")), PartitionSpec(*spec)
    )


def put(values, sharding=None):
    values = np.asarray(values, getattr(values, "dtype", np.float32))
    if sharding is None:
        return jax.device_put(values.copy())
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index].copy())


def grid(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def bits(tree):
    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return str(leaf.dtype), leaf.shape, is_key or leaf.weak_type, data.tobytes()

    return [(jax.tree_util.keystr(path), of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def save(root, state):
    with ckpt.Saver(root) as saver:
        return saver.save(state, step=1)


def load(root, state, **options):
    ckpt.Reader(root).load(state, **options)
    return state


def assert_resumes_exactly(root, train, stops=(2, 3, 5)):
    """train takes a Saver and a total, builds its state anew, and returns what it has trained."""
    with ckpt.Saver(root.with_name("unbroken")) as saver:
        unbroken = bits(train(saver, stops[-1]))
    for total in stops:
        with ckpt.Saver(root) as saver:
            resumed = train(saver, total)
    assert bits(resumed) == unbroken
    return resumed


def with_copies(sharding, copies):
    """Returns a replicated array whose devices in this process hold those values."""
    devices = sorted(sharding.addressable_devices, key=lambda device: device.id)
    parts = [jax.device_put(copy, device) for copy, device in zip(copies, devices, strict=True)]
    return jax.make_array_from_single_device_arrays(copies[0].shape, sharding, parts)
