"""Modules, objects and containers resume exactly, also where training changes their form."""

import collections
import copy
import dataclasses
import os
import signal
import types
import typing

import numpy as np
import pytest
import torch
from rig import stored_names
from runs import assert_resumes, assert_same, backward, mlp, run, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import Adam, lr_scheduler

import ckpt


def trainer_of(make_model, before_step=lambda model, number: None):
    def trainer():
        model = make_model()
        optimizer = Adam(model.parameters(), lr=0.05)

        def step(number):
            before_step(model, number)
            train(model, optimizer)

        return {"model": model, "optimizer": optimizer}, step, model.state_dict

    return trainer


def observed():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), nn.Linear(4, 1))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class Remembering(nn.Linear):
    """Its buffers grow, come late, or repeat one element."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("last", None)
        self.register_buffer("ones", torch.ones(1).expand(4))

    def forward(self, inputs):
        self.seen = torch.cat([self.seen, inputs[0]])
        shift = 0 if self.last is None else self.last
        self.last = inputs[1] if len(self.seen) > 4 else None
        return super().forward(inputs + shift + self.seen.mean() * self.ones)


def lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
    model[2].unused = nn.LazyLinear(1)
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("make", [observed, Remembering, lazy])
def test_tensors_that_grow_or_get_their_shape_late(tmp_path, make):
    def trainer():
        state, step, weights = trainer_of(make)()
        return state, step, lambda: {name: value for name, value in weights().items() if "unused" not in name}

    assert_resumes(tmp_path, trainer)


def test_a_parameter_that_training_replaces_by_a_larger_one(tmp_path):
    def trainer():
        points = {"xy": nn.Parameter(torch.randn(2, 4))}
        optimizer = Adam(points.values(), lr=0.05)

        def step(number):
            if number % 3 == 1:
                points["xy"] = optimizer.param_groups[0]["params"][0] = nn.Parameter(
                    points["xy"].detach().repeat(2, 1)
                )
                optimizer.state.clear()
            train(lambda inputs: inputs @ points["xy"].t(), optimizer)

        return {"points": points, "optimizer": optimizer}, step, lambda: points

    assert_resumes(tmp_path, trainer)


class Packed(nn.Linear):
    """Like a quantized layer, it saves keys that it does not take back: one live, and one a copy."""

    def __init__(self, bits=4):
        super().__init__(4, 1)
        self.scales, self.bits = torch.rand(1), bits

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.scales"] = self.scales
        destination[f"{prefix}weight.settings"] = torch.tensor([self.bits])


def test_keys_that_a_module_does_not_take_back(root):
    saved, loaded, other = Packed(), Packed(), Packed(bits=8)
    before = other.weight.clone()
    with ckpt.Saver(root) as saver:
        saver.save({"model": saved}, step=1)
        saver.load({"model": loaded})
        with pytest.raises(ckpt.IncompatibleError, match="weight.settings differs"):
            saver.load({"model": other})
    assert_same((loaded.state_dict(), other.weight), (saved.state_dict(), before))


def test_a_failed_load_leaves_a_lazy_module_lazy(root):
    saved, loaded = (nn.Sequential(nn.LazyLinear(4), Packed(bits)) for bits in (4, 8))
    saved(torch.ones(1, 3))
    with ckpt.Saver(root) as saver:
        saver.save({"model": saved}, step=1)
        with pytest.raises(ckpt.IncompatibleError):
            saver.load({"model": loaded})
    assert loaded(torch.ones(1, 7)).shape == (1, 1)


def test_what_training_freezes_stays_frozen(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        model[0].requires_grad_(False)
        return model

    def before_step(model, number):
        if number == 1:
            model[0].requires_grad_(True)
            model[1].eval().requires_grad_(False)

    assert_resumes(tmp_path, trainer_of(make, before_step))

    model = make()
    model[2].bias.requires_grad_(False)  # the restarted script's own choice
    run(tmp_path / "broken", trainer_of(lambda: model))
    assert [parameter.requires_grad for parameter in model.parameters()] == [
        True,
        True,
        False,
        False,
        True,
        False,
    ]
    weights_only = make()
    ckpt.Reader(tmp_path / "broken").load({"model": weights_only})
    assert weights_only[1].training and weights_only[1].weight.requires_grad


def test_what_the_script_freezes_after_its_load_is_its_own_choice(root):
    def frozen_at_each_step(total, freezes):
        model, seen = mlp(), []
        with ckpt.Saver(root) as saver:
            steps = saver.steps({"model": model}, total)
            model[0].requires_grad_(not freezes)
            for step in steps:
                seen.append(not model[0].weight.requires_grad)
                if step == 2:
                    model[0].requires_grad_(True)
        return seen

    runs = [(1, True), (2, False), (3, True), (4, True), (5, True)]
    assert [frozen_at_each_step(*each) for each in runs] == [[True], [False], [True], [False], [False]]


def test_inner_wrappers_leave_no_trace_in_names(tmp_path):
    def wrapped():
        model = mlp()
        model[0] = torch.compile(checkpoint_wrapper(model[0]), backend="eager")
        model[2] = checkpoint_wrapper(model[2])
        return model

    run(tmp_path, trainer_of(mlp), stop_at=2)
    state, _, _ = trainer_of(wrapped)()
    with ckpt.Saver(tmp_path) as saver:
        saver.load(state)
        saver.save(state, step=2)
    assert stored_names(tmp_path, 3) == stored_names(tmp_path, 2)


class WarmUp(lr_scheduler.LRScheduler):
    """Its state_dict holds another scheduler, a method, and an optimizer under a second name."""

    def __init__(self, optimizer):
        self.then, self.target = lr_scheduler.ExponentialLR(optimizer, 0.7), optimizer
        self.advance = self._advance
        super().__init__(optimizer)

    def _advance(self):
        self.last_epoch += 1

    def step(self):
        self.advance()
        if self.last_epoch > 2:
            self.then.step()


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_objects_within_objects_are_filled_in_place(tmp_path, allow_pickle):
    def trainer():
        state, step, result = trainer_of(mlp)()
        state["scheduler"] = scheduler = WarmUp(state["optimizer"])
        return state, lambda number: (step(number), scheduler.step()), result

    assert_resumes(tmp_path, trainer, allow_pickle=allow_pickle)


def test_an_object_that_holds_the_whole_trainer_keeps_its_gradients(tmp_path):
    class Whole:
        def __init__(self):
            self.model = mlp()
            self.optimizer = Adam(self.model.parameters(), lr=0.05)

        def step(self, number):
            backward(self.model)
            if number % 3 == 2:
                self.optimizer.step()
                self.optimizer.zero_grad()

        def state_dict(self):
            return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])

    assert_resumes(tmp_path, lambda: ({"all": (whole := Whole())}, whole.step, whole.model.state_dict))


class Transition(typing.NamedTuple):
    seen: torch.Tensor
    reward: float


@dataclasses.dataclass(frozen=True)
class Progress:
    model: nn.Module
    counts: dict = dataclasses.field(default_factory=lambda: {"deep": [[]]})


class Tally:
    total = 0


def test_containers_and_records_are_filled_in_place_at_any_depth(tmp_path):
    def trainer():
        data = torch.arange(16.0).reshape(8, 2)
        progress, tally, space = Progress(mlp()), Tally(), types.SimpleNamespace(count=0)
        innermost, replay = progress.counts["deep"][0], collections.deque(maxlen=3)
        optimizer = Adam(progress.model.parameters())
        state = {"all": (progress, optimizer), "replay": replay, "tally": tally, "space": space}
        state |= {"grown": np.zeros(0), "best": None}

        def step(number):
            train(progress.model, optimizer)
            innermost.append(number)
            replay.append(Transition(data[number], 0.5))
            tally.total, space.count = tally.total + number, space.count + 1
            state["grown"] = np.append(state["grown"], number)
            if number > 0:
                state["best"] = progress.model[0].bias.detach().clone()
                state["late"] = state.get("late", 0) + 1

        def result():
            assert all(type(item) is Transition for item in replay)
            plain = [innermost, tally.total, space.count, state["grown"], state["best"], state["late"]]
            return progress.model.state_dict(), list(replay), data, plain

        return state, step, result

    assert_resumes(tmp_path, trainer, allow_pickle=True)


def test_a_container_that_is_shared_here_and_was_not_gets_both_contents(root):
    row = []
    state = {"rows": [row, row]}
    with ckpt.Saver(root) as saver:
        saver.save({"rows": [[1], [2]]}, step=1)
        saver.load(state)
    assert state == {"rows": [[1], [2]]} and state["rows"][0] is row


def test_what_is_in_two_places_is_one_object_again(tmp_path):
    def trainer():
        episodes, state = [], {}
        state |= {"episodes": episodes, "current": [], "seen": torch.zeros(2), "last": None}

        def step(number):
            if number % 4 == 0:
                state["current"] = []
                episodes.append(state["current"])
                state["last"] = state["seen"]
            state["current"].append(number)
            state["seen"] += 1

        return state, step, lambda: state

    assert_resumes(tmp_path, trainer)


def test_an_array_that_training_replaces_is_filled_only_if_it_has_no_other_use(tmp_path):
    def trainer():
        zeros, own = torch.zeros(2), types.SimpleNamespace(total=np.zeros(2))
        state = {"hidden": zeros, "total": own.total}

        def step(number):
            state["hidden"] = zeros if number == 3 else state["hidden"] + 1
            state["total"] = own.total = own.total + number  # it never reads this from the state

        return state, step, lambda: state

    assert_resumes(tmp_path, trainer)


def test_a_load_leaves_alone_what_the_state_has_only_pointed_to(tmp_path):
    def trainer():
        model, rows, phases = mlp(), torch.arange(16.0).reshape(8, 2), [[0.9], [0.5]]
        state = {"best": model.state_dict(), "model": model, "row": rows[0], "phase": phases[0], "sum": 0.0}

        def step(number):
            state.update(
                row=rows[number], phase=phases[number // 2 % 2], best=copy.deepcopy(model.state_dict())
            )
            state["sum"] += state["phase"][0] + state["row"][0].item()
            model[0].bias.data += 1

        return state, step, lambda: (state["best"], state["sum"], rows, phases)

    assert_resumes(tmp_path, trainer, stops=(1, 3, 5))


class Logger:
    """It refers to itself, and to a list in the state."""

    def __init__(self, lines):
        self.lines, self.count, self.hook = lines, 0, self.write

    def write(self):
        self.count += 1
        self.lines.append(self.count)


def test_a_pickled_object_keeps_its_references(tmp_path):
    def trainer():
        logger = Logger(lines := [])
        return {"lines": lines, "logger": logger}, lambda _: logger.hook(), lambda: (lines, logger.count)

    assert_resumes(tmp_path, trainer, allow_pickle=True)


def test_the_order_and_the_loss_of_keys_come_back(tmp_path):
    def trainer():
        recent, space = collections.OrderedDict(a=torch.zeros(1), b=torch.ones(1)), types.SimpleNamespace()
        state = {"recent": recent, "space": space, "warm_up": 1}

        def step(number):
            recent.move_to_end(oldest := next(iter(recent)))
            recent[oldest] += number + getattr(space, "late", 0) + state.pop("warm_up", 0)
            if number == 4:
                space.late = 7

        return state, step, lambda: list(recent.values())

    assert_resumes(tmp_path, trainer)


def test_an_object_that_training_replaces_by_another_sort_is_refused(root):
    def trainer():
        state, _, result = trainer_of(mlp)()
        state["scheduler"] = lr_scheduler.LinearLR(state["optimizer"])

        def step(_):
            state["scheduler"], state["model"][1] = lr_scheduler.StepLR(state["optimizer"], 2), nn.Dropout()

        return state, step, result

    run(root, trainer, stop_at=2)
    with pytest.raises(
        ckpt.IncompatibleError, match="(?s)model.1 is Tanh here, and Dropout.*scheduler is LinearLR"
    ):
        run(root, trainer)


def test_one_array_that_becomes_two_is_refused_after_the_first_step(root):
    state = dict.fromkeys("hc", torch.zeros(2))
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.UsageError, match="c began as the same array as h"):
        for step in saver.steps(state, 9):
            assert step == 0
            state.update(h=state["h"] + 1, c=state["c"] + 2)


@pytest.mark.parametrize("placeholder", [{"average": None}, {}])
def test_an_object_that_training_makes_is_refused_by_its_path(root, placeholder):
    def trainer(extra):
        state, _, result = trainer_of(mlp)()
        state |= extra
        return state, lambda number: state.update(average=nn.Linear(1, 1)), result

    run(root, lambda: trainer(placeholder), stop_at=2)
    with pytest.raises(ckpt.IncompatibleError, match="average is a Linear .* make it before the load"):
        run(root, lambda: trainer(placeholder))
    run(root, lambda: trainer({"average": nn.Linear(1, 1)}))


class Scaled(torch.Tensor):
    """A wrapper subclass, like those of torchao."""

    def __new__(cls, codes, scale, signed):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scale, signed):
        self.codes, self.scale, self.signed = codes, scale, signed

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"signed": self.signed}

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return cls(parts["codes"], parts["scale"], context["signed"])

    @classmethod
    def __torch_dispatch__(cls, function, classes, args=(), kwargs=None):
        return NotImplemented


def test_wrapper_subclasses_are_filled_or_made(root):
    saved = Scaled(torch.ones(3, dtype=torch.int8), torch.tensor(0.5), True)
    filled = Scaled(torch.zeros(3, dtype=torch.int8), torch.tensor(0.0), True)
    state = {"filled": filled, "made": None}
    with ckpt.Saver(root) as saver:
        saver.save({"filled": saved, "made": saved}, step=1)
        saver.load(state)
    for loaded in (filled, state["made"]):
        assert type(loaded) is Scaled
        assert_same(vars(loaded), vars(saved))


@pytest.mark.filterwarnings("ignore:The given NumPy array")
def test_what_saves_also_loads(root):
    def make(value):
        fixed = np.full(2, value)
        fixed.flags.writeable = False
        return {"fixed": fixed, "expanded": torch.tensor([value]).expand(3)}

    name = os.fsdecode(b"caf\xe9")
    state = make(0) | {"by_file": {}}
    with ckpt.Saver(root) as saver:
        saver.save(make(1) | {"by_file": {name: np.ones(1), "caf\ufffd": np.zeros(1)}}, step=1)
        saver.load(state)
    assert_same(state, make(1) | {"by_file": {name: np.ones(1), "caf\ufffd": np.zeros(1)}})


def test_tensors_without_an_address_are_never_tied(root):
    class Remote(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cpu = False

        def data_ptr(self):
            return 0

    with ckpt.Saver(root) as saver:
        saver.save({key: torch.ones(2).as_subclass(Remote) for key in "qkv"}, step=1)
    assert stored_names(root, 1) == ["k", "q", "v"]


def partitioned():
    model = nn.Linear(1, 1)
    model.weight.ds_tensor = torch.ones(1)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [(partitioned, "partitioned by DeepSpeed"), (lambda: {torch.ones(1), torch.ones(1)}, "a set of tensors")],
)
def test_what_would_resume_wrongly_is_refused_before_the_first_step(root, make, message):
    with (
        ckpt.Saver(root, allow_pickle=True) as saver,
        pytest.raises(ckpt.UsageError, match=f"it is {message}"),
    ):
        for _ in saver.steps({"it": make()}, 9):
            pytest.fail("it has trained")


def test_an_optimizers_state_is_tried_after_its_first_step(root):
    model, done = mlp(), 0
    optimizer = Adam(model.parameters())
    with (
        ckpt.Saver(root) as saver,
        pytest.raises(ckpt.UsageError, match=r"optimizer.state.model.0.bias.odd is"),
    ):
        for done in saver.steps({"model": model, "optimizer": optimizer}, 99):
            if done == 3:
                train(model, optimizer)
                optimizer.state[model[0].bias]["odd"] = object()
    assert done == 3


def test_ctrl_c_never_leaves_half_a_load(root):
    first, second = mlp(), mlp()
    first.register_load_state_dict_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    state = {"first": first, "count": 1, "second": second}
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        state["count"] = 2
        with pytest.raises(KeyboardInterrupt):
            saver.load(state)
    assert state["count"] == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
