"""JAX's arrays: types, shards, donation, and loads into a model that has changed."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax_rig import bits, grid, load, put, save, sharded, with_copies
from rig import command, stored_names

import ckpt
from ckpt._arrays import jax as jax_kind

add_one = jax.jit(lambda array: array + 1, donate_argnums=0)


@pytest.fixture(params=["main memory", "accelerator"])
def any_device(request, monkeypatch):
    """The second takes, on the CPU, the way that the arrays of a GPU take."""
    if request.param == "accelerator":
        monkeypatch.setattr(jax_kind, "_is_in_main_memory", lambda part: False)


def test_no_framework_is_imported_or_needed():
    assert importlib.util.find_spec("torch") is None
    script = "import ckpt, sys; assert not {'jax', 'flax', 'optax', 'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_type_comes_back(root, any_device):
    def make(seed):
        names = "bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64"
        state = {name: put((grid(4, 2) * seed).astype(jnp.dtype(name)), sharded("x")) for name in names}
        keys = jax.device_put(jax.random.split(jax.random.key(seed), 4), sharded("y"))
        state |= {"keys": keys, "rbg": jax.random.key(seed, impl="rbg"), "raw": jax.random.PRNGKey(seed)}
        return state | {"weak": jnp.asarray(seed / 2), "empty": put(grid(0, 3)), "by": {7: put(seed), -1: {}}}

    save(root, make(1))
    for state in (make(0), jax.eval_shape(lambda: make(0)), dict.fromkeys(make(0))):
        assert bits(load(root, state)) == bits(make(1))
    assert load(root, make(0))["keys"].sharding == sharded("y")


def test_each_distinct_shard_is_stored_once_and_loads_on_any_mesh(root, any_device):
    specs = {"both": ("x", "y"), "rows": ("x",), "columns": (None, ("y", "x")), "whole": ()}
    state = {name: put(grid(4, 8), sharded(*spec)) for name, spec in specs.items()}
    save(root, state | {"again": state["both"]})
    names = [name.partition("@")[0] for name in stored_names(root, 1)]
    assert names == ["both"] * 4 + ["columns"] * 4 + ["rows"] * 2 + ["whole"]

    backward = jax.devices()[::-1]
    for sharding in (
        sharded("y", shape=(1, 4), devices=backward),
        sharded(None, "x", shape=(2, 1), devices=backward[:2]),
        jax.NamedSharding(jax.make_mesh((4,), ("explicit",)), jax.P("explicit")),
        jax.sharding.SingleDeviceSharding(backward[0]),
    ):
        for like in (
            put(grid(4, 8) * 0, sharding),
            jax.ShapeDtypeStruct((4, 8), "float32", sharding=sharding),
        ):
            for array in load(root, dict.fromkeys([*specs, "again"], like)).values():
                assert array.sharding == sharding and np.array_equal(array, grid(4, 8))


def test_a_mesh_that_is_set(root):
    def make(scale):
        return {"params": jax.reshard(jnp.arange(64.0) * scale, jax.P("x")), "key": jax.random.key(scale)}

    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        with ckpt.Saver(root) as saver:
            assert saver.load(make(1)) is None
            saver.save(make(1), step=1)
        abstract = jax.eval_shape(lambda: make(0))
        state = load(root, dict(abstract))
        assert bits(state) == bits(make(1)) and state["params"].sharding == make(1)["params"].sharding
    with pytest.raises(ckpt.IncompatibleError, match="params is sharded over an abstract mesh"):
        load(root, abstract)


@pytest.mark.parametrize("sharding", [None, sharded("x")], ids=["one device", "sharded"])
def test_donation(root, sharding):
    def addresses(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    def step_in_place():
        old, before = state["w"], addresses(state["w"])
        state["w"] = add_one(old)
        assert old.is_deleted() and addresses(state["w"]) == before

    values = grid(1 << 20)
    state = {"w": add_one(put(values - 1, sharding))}
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1, background=True)
        step_in_place()
        saver.load(state, number=saver.wait().number)
        saver.save({"w": put(-values)}, step=2)  # through the same shared memory
        assert np.array_equal(state["w"], values)
        step_in_place()
        donated = state["w"]
        add_one(donated)
        with pytest.raises(ckpt.UsageError, match="w is an array that was donated"):
            saver.save({"w": donated}, step=3)


def test_misfits_are_named_and_change_nothing(root):
    with jax.enable_x64():
        wide = jnp.ones(2, "float64")
    save(root, {"a": put(grid(4, 2)), "b": put([1]), "key": jax.random.key(0, impl="rbg"), "wide": wide})
    for key, like, problem in (
        (
            "a",
            put(grid(8, 2), sharded("x")),
            r"a is F32 \[8, 2\] here, and F32 \[4, 2\] in the checkpoint\nIf",
        ),
        ("a", put(grid(4, 2).astype("int32")), "a is I32"),
        ("key", jax.random.key(0, impl="unsafe_rbg"), "key is a key of unsafe_rbg here, and of rbg"),
        ("wide", None, "jax_enable_x64"),
        ("wide", jax.ShapeDtypeStruct((2,), "float64"), "jax_enable_x64"),
    ):
        state = {"b": (before := put([0])), key: like}
        with pytest.raises(ckpt.IncompatibleError, match=problem):
            load(root, state)
        assert state["b"] is before and state[key] is like
    with pytest.raises(ckpt.UsageError, match="a is an abstract array"):
        save(root, {"a": jax.ShapeDtypeStruct((1,), "float32")})


def test_a_model_that_has_changed(root):
    save(
        root, {"params": {"embed": put(grid(2, 4), sharded("x", "y")), "head": put(grid(4)), "old": put([1])}}
    )
    embed = put(np.full((6, 2), -1, jnp.bfloat16), sharded("x"))
    state = {"params": {"embed": embed, "out": {"w": put(grid(4) * 0)}, "new": put([5])}}
    options = {"strict": False, "cast": True, "resize": True, "rename": {"params.head": "params.out.w"}}
    loaded = ckpt.Reader(root).load(state, **options)
    assert (loaded.missing, loaded.unexpected) == (["params.new"], ["params.old"])
    params = state["params"]
    assert params["embed"].tolist() == [[0, 1], [4, 5]] + [[-1, -1]] * 4
    assert (params["embed"].dtype, params["embed"].sharding) == (embed.dtype, embed.sharding)
    assert (params["out"]["w"].tolist(), params["new"].tolist()) == ([0, 1, 2, 3], [5])
    with pytest.raises(ckpt.IncompatibleError, match=r"params\.embed is abstract"):
        load(root, {"params": {"embed": jax.ShapeDtypeStruct((6, 4), "float32")}}, **options)


def test_devices_that_disagree_are_outvoted(root, any_device):
    right = grid(300)
    wrong = np.where(right == 17, np.float32(17.000002), right)
    assert not save(root, {"params": with_copies(sharded(), [right] * 4)}).unhealthy
    assert save(root, {"params": with_copies(sharded(), [wrong, right, right, right])}).unhealthy
    assert np.array_equal(ckpt.Reader(root).read("params"), right)


def test_export_and_read(root, tmp_path):
    save(root, {"params": {"w": put(grid(4, 2), sharded("x", "y"))}, "key": jax.random.key(3)})
    ckpt.Reader(root).export(tmp_path / "out.safetensors", match="params.*")
    exported = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    assert list(exported) == ["params.w"] and np.array_equal(exported["params.w"], grid(4, 2))
    whole = ckpt.Reader(root).read("")
    assert type(whole["params"]["w"]) is np.ndarray and whole["key"].tolist() == [0, 3]
    command("verify", root)


def test_pytorch_reads_and_writes(root):
    import optax
    from flax.core import freeze

    params = freeze({"weight": put(grid(4, 2).astype(jnp.bfloat16), sharded("x", "y")), "bias": put(grid(4))})
    save(root, {"model": {0: params}, "opt": optax.adam(1).init(params)})
    script = """if True:
        import ckpt, sys, torch
        model, reader = torch.nn.Sequential(torch.nn.Linear(2, 4)), ckpt.Reader(sys.argv[1])
        reader.load({"model": model}, cast=True)
        assert model[0].weight.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
        assert reader.read("opt")[0]["mu"]["weight"].dtype == torch.bfloat16
        model[0].bias.data += 10
        with ckpt.Saver(sys.argv[1]) as saver:
            saver.save({"model": model.bfloat16(), "seen": torch.tensor([3], dtype=torch.int32)}, step=2)
    """
    subprocess.run([os.environ["CKPT_TEST_PYTHON"], "-c", script, root], check=True)
    state = load(root, {"model": [params], "seen": None}, cast=True)
    assert state["model"][0]["bias"].tolist() == [10, 11, 12, 13] and state["seen"].tolist() == [3]
    assert bits(state["model"][0]["weight"]) == bits(params["weight"])


@pytest.mark.long
def test_the_manuals_recipe_imports_from_orbax(tmp_path):
    import optax
    import orbax.checkpoint as ocp

    params = {"dense": {"w": put(grid(4, 2).astype(jnp.bfloat16), sharded("x", "y"))}}
    state = {"params": params, "opt": optax.adam(1).init(params), "key": jax.random.key(7), "step": 3}
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(1000, args=ocp.args.StandardSave(state))
    page = (Path(__file__).parents[3] / "docs/guides/convert.md").read_text()
    recipe = next(block for block in page.split("```") if "orbax.checkpoint" in block).removeprefix("sh")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, env=env, check=True)

    del state["step"]
    abstract = jax.eval_shape(lambda: state)
    for loaded in (
        load(tmp_path / "runs/exp1", {"model": abstract}, strict=False)["model"],
        load(tmp_path / "runs/exp1", jax.eval_shape(lambda: state), rename={"model": ""}),
    ):
        assert bits(loaded) == bits(state)
