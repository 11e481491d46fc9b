"""Optimizers and gradients resume exactly, however the trainer has set them up."""

import collections
import functools

import pytest
import torch
from rig import stored_names
from runs import assert_resumes, assert_same, backward, mlp, run, train
from torch import nn
from torch.optim import SGD, Adam, Optimizer

import ckpt


def layers(model, order):
    return [parameter for i in order for parameter in model[i].parameters()]


class Pair(Optimizer):
    """Has a layout of its own."""

    def __init__(self, parameters):
        self.parts = [Adam([p for p in parameters if p.ndim == n], lr=0.05) for n in (1, 2)]
        super().__init__(parameters, {})

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


class Forgetful(Optimizer):
    """Its state_dict lacks the inner optimizer's state, and its load_state_dict parts their groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()


class Slow(Optimizer):
    """It stores its own state by the addresses of the parameters, which no load can find again."""

    def __init__(self, parameters):
        self.fast = Adam(parameters, lr=0.05)
        self.param_groups, self.state = self.fast.param_groups, collections.defaultdict(dict)
        self.zero_grad = self.fast.zero_grad

    def step(self):
        self.fast.step()
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

    def state_dict(self):
        return {"fast": self.fast.state_dict(), "slow": {id(key): entry for key, entry in self.state.items()}}

    def load_state_dict(self, state):
        self.fast.load_state_dict(state["fast"])
        self.state = collections.defaultdict(dict, state["slow"])


class NoSubclass:
    """It shares the groups, which the inner optimizer's load_state_dict replaces."""

    def __init__(self, parameters):
        self.inner = inner = Adam(parameters, lr=0.05)
        self.zero_grad, self.param_groups = inner.zero_grad, inner.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()

    def state_dict(self):
        return {"wrapped": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["wrapped"])


@pytest.mark.parametrize("make", [functools.partial(Adam, lr=0.05), Pair, Forgetful, Slow, NoSubclass])
def test_the_order_of_parameters_does_not_matter(tmp_path, make):
    def trainer(order=(0, 2, 4)):
        model = mlp()
        optimizer = make(layers(model, order))
        return {"optimizer": optimizer, "model": model}, lambda _: train(model, optimizer), model.state_dict

    assert_resumes(tmp_path, trainer, lambda: trainer((2, 0, 4)))


def test_the_order_of_groups_does_not_matter(tmp_path):
    def trainer(order=(0, 2, 4)):
        model = mlp()
        optimizer = Adam([{"params": model[i].named_parameters(str(i)), "lr": 0.01 * (i + 1)} for i in order])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

        def step(_):
            assert [group["params"][0] for group in optimizer.param_groups] == [
                model[i].weight for i in order
            ]
            train(model, optimizer)
            scheduler.step()

        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step, model.state_dict

    assert_resumes(tmp_path, trainer, lambda: trainer((4, 0, 2)))


def test_a_scheduler_that_writes_wrong_settings_as_it_loads(tmp_path):
    class Careless:
        state_dict = dict

        def __init__(self, optimizer):
            self.optimizer = optimizer

        def load_state_dict(self, _):
            self.optimizer.param_groups[0]["lr"] = 9

    def trainer():
        model = mlp()
        optimizer = Adam(model.parameters())
        state = {"model": model, "optimizer": optimizer, "scheduler": Careless(optimizer)}
        return state, lambda _: train(model, optimizer), model.state_dict

    assert_resumes(tmp_path, trainer)


def test_groups_that_training_adds_and_parameters_that_only_the_optimizer_holds(tmp_path):
    def trainer():
        model, scale = mlp(), nn.Parameter(torch.ones(()))
        optimizer = Adam([scale, *model[4].parameters()], lr=0.05)

        def step(number):
            if number == 1:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            backward(lambda inputs: model(inputs) * scale)
            optimizer.step()  # its first takes the gradients that the new group has gathered till now
            optimizer.zero_grad()

        return {"model": model, "optimizer": optimizer}, step, lambda: (model.state_dict(), scale)

    assert_resumes(tmp_path, trainer)


def test_a_script_that_trains_other_parameters_is_refused(root):
    def trainer(*groups):
        model = mlp()
        optimizer = Adam([{"params": model[i].parameters()} for i in groups])
        return {"model": model, "optimizer": optimizer}, lambda _: train(model, optimizer), None

    run(root, lambda: trainer(0, 2), stop_at=2)
    for groups, message in (([0], "model.2.bias in the checkpoint"), ([0, 2, 4], "model.4.bias here")):
        with pytest.raises(ckpt.IncompatibleError, match=f"optimizer trains .*{message}"):
            run(root, functools.partial(trainer, *groups))


def accumulate_and_clear_after(model, optimizer, number):
    backward(model)
    if number % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()


def accumulate_and_clear_before(model, optimizer, number):
    if number % 3 == 0:
        model.zero_grad(set_to_none=False)
    backward(model)
    if number % 3 == 2:
        optimizer.step()


def never_clear(model, optimizer, _):
    backward(model)
    optimizer.step()


def leave_a_layer_out_at_times(model, optimizer, number):
    optimizer.zero_grad(set_to_none=False)
    backward(model[2:] if number else model)
    optimizer.step()


def apply_in_the_next_step(model, optimizer, number):
    if number < 4 or number % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
    backward(model)


def accumulate_by_hand(model, _, number):
    backward(model)
    if number % 3 == 2:
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()


@pytest.mark.parametrize(
    "step",
    [
        accumulate_and_clear_after,
        accumulate_and_clear_before,
        never_clear,
        apply_in_the_next_step,
        leave_a_layer_out_at_times,
        accumulate_by_hand,
    ],
)
def test_gradients_that_a_later_step_uses_are_kept(tmp_path, step):
    def trainer():
        model = mlp()
        optimizer = Adam(model.parameters(), lr=0.05)
        state = {"model": model} | ({} if step is accumulate_by_hand else {"optimizer": optimizer})
        return state, functools.partial(step, model, optimizer), model.state_dict

    assert_resumes(tmp_path, trainer, stops=(1, 2, 3, 4, 7))


def test_gradients_that_the_next_step_clears_are_not_stored(tmp_path):
    def with_gradients(root):
        numbers = [found.number for found in ckpt.Reader(root).list()]
        return [number for number in numbers if any(".grad" in name for name in stored_names(root, number))]

    def plain():
        model = mlp()
        optimizer = Adam(model.parameters())
        return {"model": model, "optimizer": optimizer}, lambda _: train(model, optimizer), dict

    def adversarial():
        first, second = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [SGD(first.parameters()), SGD(second.parameters())]

        def step(_):
            train(second, optimizers[1])
            train(nn.Sequential(first, second), optimizers[0])

        return {"models": [first, second], "optimizers": optimizers}, step, dict

    run(tmp_path / "plain", plain)
    run(tmp_path / "adversarial", adversarial)
    assert with_gradients(tmp_path / "plain") == []
    assert with_gradients(tmp_path / "adversarial") == [1]  # no next step has been seen yet

    state, step, _ = plain()
    with ckpt.Saver(tmp_path / "own") as saver:
        step(0)
        saver.save(state, step=1)
        backward(state["model"])
        saver.save(state, step=2)
    assert with_gradients(tmp_path / "own") == [2]
    fresh = mlp()
    ckpt.Reader(tmp_path / "own").load({"model": fresh})
    assert fresh[0].weight.grad is None


def test_sparse_gradients_and_momentum(tmp_path):
    def trainer():
        table = nn.Embedding(6, 2, sparse=True)
        optimizer = SGD(table.parameters(), lr=0.1, momentum=0.9)
        step = functools.partial(accumulate_and_clear_after, lambda x: table((x > 0).sum(1)), optimizer)
        return {"table": table, "optimizer": optimizer}, step, table.state_dict

    assert_resumes(tmp_path, trainer, stops=(1, 4, 6))


def test_a_load_keeps_the_addresses_that_a_captured_graph_has(root):
    model = mlp()
    optimizer = Adam(model.parameters(), lr=torch.tensor(0.05))
    state, group = {"model": model, "optimizer": optimizer}, optimizer.param_groups[0]

    def tensors():
        return [optimizer.param_groups[0]["lr"], *optimizer.state[model[0].weight].values()]

    with ckpt.Saver(root) as saver:
        train(model, optimizer)
        saver.save(state, step=1)
        before, want = tensors(), [tensor.clone() for tensor in tensors()]
        group["lr"] *= 2
        train(model, optimizer)
        saver.load(state)
    assert list(map(id, tensors())) == list(map(id, before)) and optimizer.param_groups[0] is group
    assert_same(before, want)


def test_a_failed_load_leaves_the_groups_as_they_were(root):
    class Refusing:
        state_dict = dict

        def load_state_dict(self, _):
            raise ValueError("no")

    model = mlp()
    saved, loaded = Adam(layers(model, (0, 2)), lr=1), Adam(layers(model, (2, 0)), lr=2)
    saved.add_param_group({"params": model[4].parameters()})
    train(model, saved)
    with ckpt.Saver(root) as saver:
        saver.save({"model": model, "optimizer": saved, "last": Refusing()}, step=1)
        with pytest.raises(ckpt.IncompatibleError, match="last refused"):
            saver.load({"model": model, "optimizer": loaded, "last": Refusing()})
    [group] = loaded.param_groups
    assert (group["lr"], group["params"][0] is model[2].weight, loaded.state) == (2, True, {})
