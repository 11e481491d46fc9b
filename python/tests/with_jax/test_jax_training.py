"""Loops over pytrees: they resume exactly, are refused if their state is stale, and heal."""

import contextlib
import dataclasses
import enum
import gc
import math
import weakref

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze
from flax.training.train_state import TrainState
from jax_rig import assert_resumes_exactly, bits, grid, load, put, save, sharded
from rig import stored_steps

import ckpt

ADAM = optax.chain(optax.clip(10), optax.inject_hyperparams(optax.adam)(0.1))
grow = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf * 2 + 1, tree))
descend = jax.jit(lambda train: train.apply_gradients(grads=grow(train.params)))


def new_params():
    return {"w": put(grid(4, 2), sharded("x")), "b": put([1, 2])}


def new_train():
    return TrainState.create(apply_fn=print, params=new_params(), tx=ADAM)


def test_train_state_with_copies_of_itself(root):
    def train(saver, total):
        first = new_train()
        state = {"train": first, "ema": first.params, "best": None, "past": [], "key": jax.random.key(0)}
        for step in saver.steps(state, total):
            state["train"], state["key"] = descend(state["train"]), jax.random.fold_in(state["key"], step)
            state["ema"] = jax.tree.map(
                lambda *all: sum(all), state["ema"], state["train"].params, first.params
            )
            if step == 1:
                state["best"] = state["train"]
                state["past"].append(state["ema"]["w"])
        return state

    state = assert_resumes_exactly(root, train)
    assert state["best"].tx is ADAM and state["past"][0].sharding.is_equivalent_to(sharded("x"), 2)


class Phase(enum.Enum):
    WARM_UP = 1
    MAIN = 2


@pytest.mark.parametrize(
    ("first", "later"),
    [(Phase.WARM_UP, Phase.MAIN), (None, Phase.MAIN), ((), ("a", (1, Phase.MAIN))), (math.inf, 0.5)],
)
def test_a_static_field_that_training_has_changed_comes_back(root, first, later):
    @flax.struct.dataclass
    class Staged:
        weight: jax.Array
        phase: object = flax.struct.field(pytree_node=False)

    for _ in range(2):
        state = {"staged": Staged(jnp.zeros(2), first)}
        with ckpt.Saver(root) as saver:
            for _ in saver.steps(state, 1):
                state["staged"] = Staged(state["staged"].weight + 1, later)
        assert state["staged"].phase == later


def test_a_crash_goes_on_from_memory(tmp_path):
    def train(name, crash_at=None):
        state = {"train": new_train()}
        with (
            contextlib.suppress(ZeroDivisionError),
            ckpt.Saver(tmp_path / name, memory_dir=tmp_path) as saver,
        ):
            steps = saver.steps(state, 6, memory_every=1, background=False)
            for step in steps:
                if step == crash_at:
                    raise ZeroDivisionError
                state["train"] = descend(state["train"])
        return steps.resumed and (steps.resumed.step, steps.resumed.source), bits(jax.tree.leaves(state))

    train("broken", crash_at=4)
    assert train("broken") == ((4, "memory"), train("unbroken")[1])


def test_a_pytree_that_a_load_cannot_make_is_refused(root):
    save(root, {"train": new_train(), "params": new_params()})
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.IncompatibleError, match="train is a TrainState in"):
        saver.load({"train": None, "params": new_params()})


def test_a_reader_parts_what_the_script_has_built_as_one(root):
    save(root, {"params": new_params(), "ema": grow(new_params())})
    state = load(root, dict.fromkeys(["params", "ema"], new_params()))
    assert bits(state) == bits({"params": new_params(), "ema": grow(new_params())})


@jax.tree_util.register_pytree_node_class
class Pair:
    __slots__ = ("parts",)

    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


@flax.struct.dataclass
class Staged:
    w: jax.Array
    stage: int = flax.struct.field(pytree_node=False)


@dataclasses.dataclass
class Average:
    params: object

    def state_dict(self):
        return {"params": self.params}

    def load_state_dict(self, state):
        self.params = jax.tree.map(jnp.copy, state["params"])


def test_other_pytrees_and_objects(root):
    def train(saver, total):
        layers = Pair(put([1]), [jax.nn.relu, jnp.tanh, put([2])], None)
        state = {"layers": layers, "frozen": freeze({0: {"w": put([3])}}), "staged": Staged(put([4]), 0)}
        state |= {"average": Average(freeze(new_params())), "ref": jax.new_ref(put([5]))}
        for _ in saver.steps(state, total):
            first, (relu, tanh, last), _ = state["layers"].parts
            state["layers"], state["frozen"] = (
                Pair(relu(first) + 1, [relu, tanh, last + 1], None),
                grow(state["frozen"]),
            )
            staged = state["staged"]
            state["staged"] = Staged(staged.w + staged.stage, staged.stage + 1)
            state["average"].params = grow(state["average"].params)
            state["ref"][...] += 1
        assert state["average"].params["w"].sharding.is_equivalent_to(sharded("x"), 2)
        return state | {"average": state["average"].params, "ref": state["ref"][...]}

    assert list(assert_resumes_exactly(root, train)["frozen"]) == [0]


def test_the_sharding_that_training_has_chosen_comes_back(root):
    def start(*spec):
        state = {"w": put(grid(4, 2), sharded(*spec))}
        with ckpt.Saver(root) as saver:
            steps = saver.steps(state, 1)
            loaded = state["w"].sharding
            for _ in steps:
                state["w"] = jax.device_put(state["w"] + 1, sharded("y"))
        return loaded

    assert [start(), start(), start("x")] == [sharded(), sharded("y"), sharded("x")]


class Network(nnx.Module):
    def __init__(self, seed=0, *, is_tied=True):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.relu)
        self.dropout, self.out = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        if is_tied:
            self.out.kernel = self.layers.layers[0].kernel

    def __call__(self, inputs):
        return self.out(self.dropout(self.layers(inputs)))


@nnx.jit
def nnx_step(model, optimizer, loss):
    value, gradients = nnx.value_and_grad(lambda model: (model(grid(4, 2)) ** 2).mean())(model)
    optimizer.update(model, gradients)
    loss.update(values=value)


def test_nnx(root):
    def train(saver, total):
        model, loss = Network(), nnx.metrics.Average()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        state = {"ema": nnx.state(model, nnx.Param), "net": model, "adam": optimizer, "loss": loss}
        for step in saver.steps(state, total):
            nnx_step(model, optimizer, loss)
            state["ema"] = grow(state["ema"])
            if step == 2:
                model.eval()
        assert model.out.kernel is model.layers.layers[0].kernel
        return nnx.state((model, optimizer, loss)), state["ema"]

    trained, _ = assert_resumes_exactly(root, train)
    abstract = nnx.eval_shape(Network)
    load(root, {"net": abstract})
    assert bits(nnx.state(abstract)) == bits(trained[0])
    pure = load(root, {"net": nnx.state(Network(1), nnx.Param)}, strict=False)["net"]
    assert bits(pure["out"]["bias"]) == bits(abstract.out.bias)


def test_nnx_that_has_changed(root):
    saved = Network(is_tied=False)
    save(root, {"model": saved})
    with pytest.raises(ckpt.IncompatibleError, match=r"model\.out\.kernel is tied to another variable"):
        load(root, {"model": Network()})
    model = nnx.Dict(head=nnx.Linear(2, 3, rngs=nnx.Rngs(1)))
    load(root, {"model": model}, strict=False, resize=True, rename={"model.out": "model.head"})
    assert np.array_equal(model["head"].kernel[:, :2], saved.out.kernel[...])


def rebinds_a_variable(saver):
    params = new_params()
    state = {"params": params, "key": jax.random.key(0)}
    for step in saver.steps(state, 3, every=1):
        params, state["key"] = grow(params), jax.random.fold_in(state["key"], step)


def rebinds_the_state(saver):
    state = {"params": new_params()}
    for _ in (step for step in saver.steps(state, 3, every=1)):
        state = grow(state)


def rebinds_an_attribute(saver):
    trainer = Average(new_params())
    for _ in saver.steps({"params": trainer.params}, 3, every=1):
        trainer.params = grow(trainer.params)


def forgets_the_optimizer(saver):
    state = {"params": new_params(), "opt": ADAM.init(new_params())}
    opt = state["opt"]
    for _ in saver.steps(state, 3, every=1):
        state["params"], opt = ADAM.update(state["params"], opt)


def donates(saver):
    state = {"w": jnp.ones(3)}
    for _ in saver.steps(state, 3, every=1):
        jax.jit(grow, donate_argnums=0)(state["w"])


@pytest.mark.parametrize(
    "train", [rebinds_a_variable, rebinds_the_state, rebinds_an_attribute, forgets_the_optimizer, donates]
)
def test_a_stale_state_is_refused_before_any_save(root, train):
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.UsageError, match="in the state"):
        train(saver)
    assert stored_steps(root) == []


def test_a_state_that_goes_stale_after_a_warm_up_is_not_saved(root):
    params = new_params()
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.UsageError, match="has given params new arrays"):
        for step in saver.steps({"params": params}, 5, every=2):
            params = grow(params) if step > 2 else params
    assert stored_steps(root) == [2]


def test_honest_loops_are_not_refused(root):
    def train(saver, total):
        params, key = new_params(), jax.random.key(0)
        state = {"base": params, "params": params, "key": key, "adapter": put([0])}
        steps = saver.steps(state, total, every=1)
        own = state["params"]
        for step in steps:
            if step > 0:  # the first only warms up
                params, key = grow(state["base"]), jax.random.fold_in(state["key"], step)
                state["adapter"] += params["b"][0] + jax.random.uniform(key)
                own = grow(own)
                state["params"] = jax.tree.map(jnp.copy, own)
        return state

    assert_resumes_exactly(root, train)


def test_a_loop_that_would_miss_the_load_is_refused(root):
    def train(total, on_diverged=None):
        w = put([1])
        state = {"params": w}
        with ckpt.Saver(root) as saver:
            for _ in saver.steps(state, total, on_diverged=on_diverged):
                state["params"] = w = w * (np.nan if on_diverged else 2)

    with pytest.raises(ckpt.UsageError, match="go on with the old ones in w"):
        train(1, on_diverged=print)
    root = root.with_name("another")
    train(1)
    with pytest.raises(ckpt.UsageError, match="go on with the old ones in w"):
        train(2)


def test_the_loop_keeps_no_old_arrays_alive(root):
    save(root, {"params": new_params()})
    state, gone = {"params": new_params()}, []
    with ckpt.Saver(root) as saver:
        steps = saver.steps(state, 5, every=1)
        params = state["params"]
        for _ in steps:
            gone.append(weakref.ref(params["w"]))
            state["params"] = params = grow(params)
        gc.collect()
        assert [old() for old in gone] == [None] * 4


@pytest.mark.parametrize(
    ("make", "has_diverged"),
    [
        (lambda bad: new_train().replace(params={"w": bad}), True),
        (lambda bad: optax.ScaleByAdamState(0, bad, None), True),
        (lambda bad: {"best": bad, "actor_params": bad}, True),
        (lambda bad: nnx.Dict(w=nnx.Param(bad)), True),
        (lambda bad: nnx.Dict(mean=nnx.BatchStat(bad)), False),
        (lambda bad: {"params": {"batch_stats": bad}}, False),
        (lambda bad: {"losses": bad}, False),
    ],
)
def test_what_counts_as_weights(root, make, has_diverged):
    checkpoint = save(root, {"run": make(put([1, 2, 3, np.nan], sharded("x")))})
    assert checkpoint.unhealthy and checkpoint.diverged == has_diverged


def test_a_run_that_diverges_stops_or_heals(root):
    def train(root, heals):
        state = {
            "params": {"w": put([1, 1], sharded("x")), "mask": put([1, 1, 1, 1, 1, -np.inf])},
            "rate": np.inf,
        }
        with ckpt.Saver(root) as saver:
            heal = (lambda _: state.update(rate=2.0)) if heals else None
            for step in saver.steps(state, 4, every=1, on_diverged=heal):
                state["params"] = state["params"] | {
                    "w": state["params"]["w"] * (state["rate"] if step == 2 else 2)
                }
        return state["params"]["w"].tolist()

    with pytest.raises(ckpt.DivergedError, match=r"params\.w"):
        train(root, heals=False)
    assert train(root.with_name("healed"), heals=True) == [16, 16]


class Loader:
    def __init__(self, scale):
        self._scale = scale

    def __iter__(self):
        return ({"x": put(grid(4) * self._scale + i, sharded("x"))} for i in range(3))


def test_batches_of_jax_arrays(root):
    def train(saver, total, scale=1):
        state = {"sum": put(grid(4)), "data": ckpt.Batches(Loader(scale))}
        for _ in saver.steps(state, total):
            state["sum"] = grow(state["sum"]) + next(state["data"])["x"]
        return state["sum"]

    assert_resumes_exactly(root, train)
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.IncompatibleError, match="its data has changed"):
        train(saver, 6, scale=2)


def test_a_loop_of_ones_own_keeps_no_old_arrays_alive(root):
    params = new_params()
    first = weakref.ref(params["w"])
    with ckpt.Saver(root) as saver:
        for step in (1, 2):
            saver.save({"params": params}, step=step)
            params = grow(params)
        gc.collect()
        assert first() is None


def test_an_abstract_start(root):
    def train(saver, total):
        state = jax.eval_shape(lambda: {"train": new_train()})
        steps = saver.steps(state, total)
        if not steps.resumed:
            state.update(train=new_train())
        for _ in steps:
            state["train"] = descend(state["train"])
        return state

    assert_resumes_exactly(root, train, stops=(1, 2))


class Counting(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.zeros(2))
        self.seen, self.settings, self._count, self.heat = [], {"noise": 1.0}, 0, np.float32(1)


def test_plain_attributes_of_nnx_come_back(root):
    def train(root, total):
        model = Counting()
        with ckpt.Saver(root) as saver:
            for step in saver.steps({"model": model}, total):
                model.w[...] += 1
                model.seen.append(step)
                model.settings["noise"] /= 2
                model._count, model.heat = model._count + 1, model.heat / 2
                model.late = getattr(model, "late", 0) + 1
        return repr((model.seen, model.settings, model._count, model.heat, model.late))

    train(root, 2)
    train(root, 3)
    assert train(root, 5) == train(root.parent / "unbroken", 5)


def test_an_optimizer_that_training_has_replaced_is_refused_until_it_is_set(root):
    def new_state(rate):
        return {"train": TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=optax.adam(rate))}

    def train(first_rate, total):
        state = new_state(first_rate)
        with ckpt.Saver(root) as saver:
            for step in saver.steps(state, total):
                params = {"w": jnp.full(2, step + 1.0)}
                state["train"] = state["train"].replace(params=params, tx=optax.adam(0.1))

    train(1.0, 2)
    assert load(root, new_state(1.0))["train"].params["w"][0] == 2
    with pytest.raises(ckpt.IncompatibleError, match="train.tx is another function"):
        train(1.0, 3)
    train(0.1, 3)
    train(0.5, 4)  # now it is the script's own choice


def test_the_metadata_that_training_gives_a_variable_comes_back(root):
    for _ in range(2):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        with ckpt.Saver(root) as saver:
            for _ in saver.steps({"model": model}, 1):
                model.kernel.set_metadata(tag="frozen")
        assert model.kernel.tag == "frozen"


class Frozen(nnx.Variable):
    pass


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("model.kernel.type", lambda model: setattr(model, "kernel", Frozen(model.kernel[...]))),
        ("model.param_dtype", lambda model: setattr(model, "param_dtype", jnp.bfloat16)),
    ],
)
def test_a_class_that_training_has_replaced_is_refused_until_it_is_set(root, path, change):
    def train(is_set_first):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        if is_set_first:
            change(model)
        with ckpt.Saver(root) as saver:
            for _ in saver.steps({"model": model}, 1):
                change(model)

    train(is_set_first=False)
    with pytest.raises(ckpt.IncompatibleError, match=f"{path} is another function or class"):
        train(is_set_first=False)
    train(is_set_first=True)
