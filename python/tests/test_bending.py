"""Loads into a model that has changed: strict, cast, resize and rename."""

import copy
import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import torch
from rig import flip_last_byte, succeed
from runs import assert_same
from torch import nn, optim

import ckpt

ALL = {"strict": False, "cast": True, "resize": True}


def net(layers=2, vocabulary=10, head="head"):
    body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    return nn.Sequential(
        OrderedDict({"embed": nn.Embedding(vocabulary, 4), "body": body, head: nn.Linear(4, vocabulary)})
    )


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(8))[:, :8].square().mean().backward()
        optimizer.step()


def trainer(model, kind=optim.AdamW, **options):
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


def saved(root, state):
    if "model" in state and "optimizer" in state:
        train(state["model"], state["optimizer"])
    with ckpt.Saver(root) as saver:
        saver.save(state, step=2)
    return state


def load(root, state, **options):
    return ckpt.Reader(root).load(state, **options)


def refusal(root, state, **options):
    """Returns the message, once it has seen that the state is as it was."""

    def snapshot():
        return copy.deepcopy(
            {key: getattr(value, "state_dict", lambda v=value: v)() for key, value in state.items()}
        )

    before = snapshot()
    with pytest.raises(ckpt.IncompatibleError) as failed:
        load(root, state, **options)
    assert_same(snapshot(), before)
    return str(failed.value)


def entry(state, name):
    return state["optimizer"].state.get(state["model"].get_parameter(name))


def test_a_strict_load_names_just_the_options_that_would_help(root):
    saved(root, {"model": net(), "ids": torch.arange(3), "norm": nn.BatchNorm1d(2)})
    for state, given, wanted in (
        ({"model": net(3)}, {}, {"strict"}),
        ({"model": net(1)}, {}, {"strict"}),
        ({"model": net(), "new": 1}, {}, {"strict"}),
        ({"model": net(head="out")}, {}, {"strict", "rename"}),
        ({"model": net().half()}, {}, {"cast"}),
        ({"model": net(vocabulary=9)}, {"strict": False}, {"resize"}),
        ({"model": net(vocabulary=12).half()}, {"cast": True}, {"resize"}),
        ({"norm": nn.BatchNorm1d(3)}, {}, {"resize"}),
        ({"ids": torch.zeros(3)}, ALL, set()),
        ({"ids": torch.zeros(3, 1, dtype=torch.int64)}, {}, set()),
    ):
        message = refusal(root, state, **given)
        assert {option for option in (*ALL, "rename") if f"{option}=" in message} == wanted, message


def test_what_is_missing_stays_and_is_listed(root):
    @dataclasses.dataclass
    class Old:
        a: torch.Tensor
        gone: int = 1

    @dataclasses.dataclass
    class New:
        a: torch.Tensor
        added: int = 5

    New.__qualname__ = Old.__qualname__
    one = torch.ones(1)
    old = saved(root, {"model": net(), "d": {"a": one, "b": 2}, "l": [one], "r": Old(one), "other": 1})
    state = {
        "model": net(3),
        "d": {"new": 7, "a": one * 0},
        "l": [one * 0, one * 3],
        "r": New(one * 0),
        "n": 0,
    }
    fresh = copy.deepcopy(state["model"].state_dict())
    with ckpt.Saver(root) as saver:
        loaded = saver.load(state, strict=False)
    assert sorted(loaded.missing) == [
        "d.new",
        "l.1",
        "model.body.2.bias",
        "model.body.2.weight",
        "n",
        "r.added",
    ]
    assert loaded.unexpected == ["d.b", "r.gone"]
    assert loaded == ckpt.Reader(root).list()[0] == loaded and isinstance(loaded, ckpt.Checkpoint)
    assert_same(dict(state["model"].state_dict()), dict(fresh | old["model"].state_dict()))
    assert_same([state["d"], state["l"], state["n"]], [{"new": 7, "a": one}, [one, one * 3], 0])
    assert_same(vars(state["r"]), {"a": one, "added": 5})
    assert load(root, {"model": net(1)}, strict=False).unexpected == [
        "model.body.1.weight",
        "model.body.1.bias",
    ]


def test_a_load_that_would_fill_nothing_is_refused(root):
    saved(root, {"model": net(), "step": 3})
    for state in (
        {"net": net()},
        {"tokens": 0},
        {"net": net(), "step": 0},
        {"model": {"x": torch.zeros(1)}},
        {"model": nn.ModuleDict({"inner": net()}), "step": 0},
    ):
        assert "rename=" in refusal(root, state, strict=False)


@pytest.mark.parametrize("shape", [(3, 5), (5, 7), (2, 2), (6, 1), (0, 5)])
def test_cast_and_resize_fill_the_shared_block(root, shape):
    values = torch.randn(3, 5)
    saved(
        root,
        {
            "t": values,
            "strided": values.bfloat16(),
            "a": values.bfloat16(),
            "b": values.numpy(),
            "s": values[0, 0],
        },
    )
    state = {
        "t": torch.full(shape, 9.0, dtype=torch.bfloat16, requires_grad=True),
        "strided": torch.full(shape[::-1], 9.0, dtype=torch.float64).t(),
        "a": np.full(shape, 9.0, np.float32),
        "b": np.full(shape, 9.0, np.float16),
        "s": torch.zeros((), dtype=torch.float16),
    }
    load(root, state, cast=True, resize=True)
    want, box = torch.full(shape, 9.0), tuple(slice(min(pair)) for pair in zip(shape, (3, 5), strict=True))
    want[box] = values[box]
    assert torch.equal(state["t"], want.bfloat16()) and torch.equal(
        state["strided"], want.bfloat16().double()
    )
    assert (state["a"] == want.bfloat16().float().numpy()).all() and (state["b"] == want.half().numpy()).all()
    assert state["s"] == values[0, 0].half()


def test_a_cast_never_makes_a_number_infinite(root):
    saved(root, {"large": torch.tensor([1.0, -1e6]), "mask": torch.tensor([1.0, -torch.inf])})
    for large in (torch.zeros(2).half(), np.zeros(2, np.float16)):
        assert "large holds 1e+06" in refusal(root, {"large": large}, cast=True)
    state = {"large": torch.zeros(2).bfloat16(), "mask": torch.zeros(2).half()}
    load(root, state, cast=True)
    assert state["mask"].tolist() == [1, -torch.inf]


def test_norms_are_resized_and_observers_grow_as_ever(root):
    class Observer(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("scale", torch.rand(size))

        def _load_from_state_dict(self, state, prefix, *rest):
            self.scale.resize_(state[f"{prefix}scale"].shape)
            super()._load_from_state_dict(state, prefix, *rest)

    old = saved(root, {"model": nn.Sequential(nn.BatchNorm1d(2), Observer(3), nn.PReLU())})["model"]
    new = nn.Sequential(nn.BatchNorm1d(3), Observer(1))
    new[0].running_var.fill_(7)
    new.register_load_state_dict_pre_hook(lambda *_: None)
    assert load(root, {"model": new}, **ALL).unexpected == ["model.2.weight"]
    assert new[0].running_var.tolist() == [1, 1, 7] and torch.equal(new[1].scale, old[1].scale)


def test_tied_weights(root):
    def tied(vocabulary):
        model = net(vocabulary=vocabulary)
        model.head.weight = model.embed.weight
        return model

    old = saved(root, {"tied": tied(10), "apart": net()})
    new = tied(12).bfloat16()
    assert load(root, {"tied": new}, cast=True, resize=True, rename={"tied.head.weight": None}).missing == []
    assert torch.equal(new.head.weight[:10], old["tied"].embed.weight.bfloat16())
    assert "is tied to" in refusal(root, {"apart": tied(12)}, resize=True)


def test_rename_moves_paths_across_levels(root):
    old = saved(
        root, {"model": net(), "pair": (torch.ones(1), {3: torch.rand(1)}), "stats": {"seen": [1, 2]}}
    )
    want, rand = old["model"], old["pair"][1][3]
    for rename in (
        {"model.head": "model.out"},
        {"model.head.": "model.out."},
        {"model.head.weight": "model.out.weight", "model.head.bias": "model.out.bias"},
        lambda path: path.replace(".head.", ".out."),
    ):
        new = net(head="out")
        load(root, {"model": new}, rename=rename)
        assert_same(list(new.parameters()), list(want.parameters()))

    wrapped = nn.ModuleDict({"backbone": net()})
    load(root, {"net": wrapped}, rename={"model": "net.backbone"})
    assert_same(list(wrapped.parameters()), list(want.parameters()))

    state = {"body": net().body, "ends": [nn.Embedding(10, 4), {"w": torch.zeros(10, 4)}], "seen": None}
    rename = {"model.body": "body", "model.embed": "ends.0", "model.head.weight": "ends.1.w", "stats": ""}
    load(root, state, rename=rename)
    assert_same(state["body"].state_dict(), want.body.state_dict())
    assert torch.equal(state["ends"][0].weight, want.embed.weight) and torch.equal(
        state["ends"][1]["w"], want.head.weight
    )
    assert state["seen"] == [1, 2]

    swapped = net()
    load(root, {"model": swapped}, rename={"model.body.0": "model.body.1", "model.body.1": "model.body.0"})
    assert_same(list(swapped.body[0].parameters()), list(want.body[1].parameters()))

    state = {"pair": (torch.zeros(1), {4: torch.zeros(1)})}
    loaded = load(root, state, strict=False, rename={"pair.0": None, "pair.1.3": "pair.1.4"})
    assert_same(state["pair"], (torch.zeros(1), {4: rand}))
    assert loaded.missing == loaded.unexpected == ["pair.0"]


def test_a_rename_that_does_less_than_it_says_is_refused(root):
    saved(root, {"model": net(), "copy": net()})
    for rename, message in (
        ({"head": "out"}, "names head, which is no path"),
        ({"model.head": "model.out", "model.hea": "model.x"}, "names model.hea,"),
        (lambda path: path, "changes no path"),
        ({"model.body.0": "model.body.1"}, "both model.body.0.weight and model.body.1.weight"),
        ({"model.head": "model.typo"}, "renamed to model.typo.weight, which is not in the state"),
        ({"model.head": "modle.out"}, "renamed to modle.out.weight, which is not in the state"),
        ({"model.head.bias": "copy"}, "cannot put a value at copy"),
    ):
        assert message in refusal(root, {"model": net(head="out")}, strict=False, rename=rename)
    load(root, {"model": net(head="out")}, rename={"model.head": "model.out", "copy.head": "copy.out"})
    for options in ({"rename": ["a"]}, {"rename": {"a": 1}}, {"cast": torch.float16}):
        with pytest.raises(ckpt.UsageError, match=next(iter(options))):
            load(root, {"model": net()}, **options)
    with pytest.raises(ckpt.Error, match="gives 7 for model"):
        load(root, {"model": net()}, rename=lambda _: 7)


def test_optimizer_state_follows_its_parameters_through_all_four(root):
    old = saved(root, trainer(net(), lr=0.5))
    new = trainer(net(3, 12, "out").bfloat16())
    loaded = load(root, new, **ALL, rename={"model.head": "model.out"})
    assert loaded.unexpected == [] and new["optimizer"].param_groups[0]["lr"] == 0.5
    assert loaded.missing == [
        f"{start}model.body.2.{name}" for start in ("", "optimizer.state.") for name in ("weight", "bias")
    ]
    for name in ("embed.weight", "body.1.bias", "head.weight"):
        was, now = entry(old, name), entry(new, name.replace("head", "out"))
        assert_same(now["step"], torch.tensor(2.0))
        for key in ("exp_avg", "exp_avg_sq"):
            assert_same(now[key][:10], was[key].bfloat16())
            assert not now[key][10:].any()
    assert entry(new, "body.2.weight") is None
    train(**new, steps=1)
    assert [entry(new, f"body.{i}.bias")["step"] for i in (1, 2)] == [3, 1]


def test_a_new_layer_never_gets_the_moments_of_a_dropped_one(root):
    saved(root, trainer(net()))
    for new, rename in ((trainer(net(head="out")), None), (trainer(net()), {"model.head": None})):
        loaded = load(root, new, strict=False, rename=rename)
        assert len(new["optimizer"].state) == 5 and new["model"][2].weight not in new["optimizer"].state
        assert "model.head.weight" in loaded.unexpected
    assert "nothing tells which" in refusal(root, {"optimizer": trainer(net(3))["optimizer"]}, strict=False)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9}),
        (optim.Adam, {"amsgrad": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.ASGD, {"lambd": 0, "t0": 0}),
        *((kind, {}) for kind in (optim.NAdam, optim.Adadelta, optim.Rprop, optim.Adamax, optim.Adafactor)),
    ],
)
def test_new_rows_are_as_if_they_had_never_had_a_gradient(root, kind, options):
    large, small = trainer(net(vocabulary=12), kind, **options), trainer(net(), kind, **options)
    new = copy.deepcopy(large)
    with torch.no_grad():
        for part, whole in zip(small["model"].parameters(), large["model"].parameters(), strict=True):
            part.copy_(whole[: len(part)])
    train(**large)
    saved(root, small)
    load(root, new, resize=True)
    got, want = (state["optimizer"].state_dict()["state"] for state in (new, large))
    if kind is optim.Adafactor:  # its means go by the number of rows
        got, want = ([{key: t.shape for key, t in e.items()} for e in each.values()] for each in (got, want))
        assert got == want
    else:
        torch.testing.assert_close(got, want)
    train(**new)


def test_state_of_an_unknown_meaning_is_cut_and_never_padded(root):
    old = trainer(net())
    train(**old)
    entry(old, "embed.weight")["master"] = old["model"].embed.weight.detach().double()
    saved(root, old)
    message = refusal(root, trainer(net(vocabulary=12)), resize=True)
    assert "embed.weight.master belongs to a resized" in message and "strict=False" in message
    new = trainer(net(vocabulary=12))
    assert load(root, new, **ALL).missing == ["optimizer.state.model.embed.weight"]
    assert entry(new, "embed.weight") is None
    new = trainer(net(vocabulary=8).half())
    load(root, new, **ALL)
    assert_same(entry(new, "embed.weight")["master"], entry(old, "embed.weight")["master"][:8])


def test_states_that_go_by_position_are_refused_where_they_cannot_follow(root):
    class Holder:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def state_dict(self):
            return {"inner": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.optimizer.load_state_dict(state["inner"])

    def state(model):
        return {
            "model": model,
            "held": Holder(optim.Adam(model.parameters())),
            "flat": optim.LBFGS(model.parameters()),
        }

    saved(root, state(net()))
    for model in (net(3), net(vocabulary=12)):
        message = refusal(root, state(model), **ALL)
        assert "held lays out" in message and "flat keeps one history" in message


def test_an_optimizer_saved_without_names_follows_as_far_as_it_can(root):
    old = trainer(net())
    train(**old)
    with ckpt.Saver(root) as saver:
        saver.save({key: value.state_dict() for key, value in old.items()}, step=2)
    new = trainer(net(2, 12, "out").double())
    load(root, new, **ALL, rename={"model.head": "model.out"})
    assert_same(entry(new, "out.bias")["exp_avg"][:10], entry(old, "head.bias")["exp_avg"].double())
    swap = {"model.body.0": "model.body.1", "model.body.1": "model.body.0"}
    assert "reorders" in refusal(root, trainer(net()), rename=swap)
    assert "cannot gain model.out" in refusal(root, trainer(net(head="out")), strict=False)


def test_rename_reaches_the_files_of_a_folder(root):
    with ckpt.Store(root) as store, store.save(step=1) as folder:
        (folder / "trainer_state.json").write_text('{"epoch": 3}')
    for rename in ({"trainer_state": "old"}, lambda path: path.replace("trainer_state", "old")):
        state = {"old": None}
        load(root, state, rename=rename)
        assert state == {"old": {"epoch": 3}}


def test_the_scripts_groups_stay_and_join_the_schedule(root):
    def scheduled(model, *groups):
        optimizer = optim.SGD(
            [{"params": layer.parameters(), "lr": lr} for layer, lr in groups], momentum=0.9
        )
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        }

    model = net()
    old = scheduled(model, (model.embed, 1 / 16), (model.body, 1 / 8), (model.head, 1 / 4))
    train(model, old["optimizer"])
    old["scheduler"].step()
    saved(root, old)

    model = net(3)
    new = scheduled(model, (model.body[2], 8), (model.head, 9), (model.body[0], 2), (model.body[1], 4))
    loaded = load(root, new, strict=False)
    assert [group["lr"] for group in new["optimizer"].param_groups] == [4, 1 / 8, 1, 2]
    assert (new["scheduler"].base_lrs, new["scheduler"].get_last_lr()) == ([8, 1 / 4, 2, 4], [4, 1 / 8, 1, 2])
    assert [path[-1] for path in loaded.missing if "param_groups" in path] == ["0", "2", "3"]
    assert loaded.unexpected == [
        "optimizer.state.model.embed.weight",
        *(f"optimizer.param_groups.{i}" for i in (0, 1)),
    ]
    assert_same(entry(new, "body.1.weight"), entry(old, "body.1.weight"))


def test_gradients_flags_and_averages_follow_too(root):
    class Average:
        def __init__(self, model):
            self.shadow = {name: p.detach() * 2 for name, p in model.named_parameters()}
            self.losses = torch.zeros(1)

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    old = trainer(net())
    old["average"] = Average(old["model"])
    with ckpt.Saver(root) as saver:
        saver.load(old)
        old["model"].head.bias.requires_grad_(False)
        old["average"].losses = torch.ones(3)
        old["model"](torch.arange(8)).sum().backward()
        saver.save(old, step=1)
    new = trainer(net(3, 12, "out").double())
    new["average"] = Average(new["model"])
    loaded = load(root, new, **ALL, rename=lambda path: path.replace(".head.", ".out."))
    model, shadow = new["model"], new["average"].shadow
    assert_same(model.out.weight.grad, torch.cat([old["model"].head.weight.grad, torch.zeros(2, 4)]).double())
    assert not model.out.bias.requires_grad and "average.shadow.body.2.bias" in loaded.missing
    assert all(torch.equal(shadow[name], p * 2) for name, p in model.named_parameters())
    assert new["average"].losses.tolist() == [1, 1, 1]


def test_a_restart_keeps_frozen_what_the_warm_start_froze(tmp_path):
    old = trainer(net())
    with ckpt.Saver(tmp_path / "first") as saver:
        for _ in saver.steps(old, 1):
            old["model"].embed.requires_grad_(False).eval()
    for total in (1, 2):
        new = trainer(net(3))
        with ckpt.Saver(tmp_path / "second") as saver:
            steps = saver.steps(new, total)
            if not steps.resumed:
                load(tmp_path / "first", new, strict=False)
            for _ in steps:
                assert not (new["model"].embed.weight.requires_grad or new["model"].embed.training)


def test_a_failure_after_the_optimizer_has_loaded_takes_all_back(root):
    class Refuses(optim.SGD):
        def load_state_dict(self, state):
            if state["param_groups"][0]["lr"] == 1:
                raise ValueError("no")

    saved(root, trainer(net()) | {"last": Refuses([torch.ones(1)], lr=1)})
    new = trainer(net(3, 12).double()) | {"last": Refuses([torch.ones(1)], lr=2)}
    train(new["model"], new["optimizer"])
    assert "last refused" in refusal(root, new, **ALL)


def test_readers_with_ranks_agree_on_one_checkpoint(root, processes):
    """Only rank 1's share of the newest is damaged, and then only rank 1's state does not fit."""
    script = """
        import numpy
        with ckpt.Saver(ROOT) as saver:
            for step in (1, 2):
                saver.save({"x": numpy.full(4, step + 10.0 * RANK)}, step=step)
    """
    succeed(*processes.start_ranks(2, script))
    flip_last_byte(root, 2)
    script = """
        import numpy
        reader, state = ckpt.Reader(ROOT, ranks=ckpt.Ranks(RANK, 2, "readers")), {"y": numpy.zeros(4)}
        assert reader.load(state, rename={"x": "y"}).step == 1 and state["y"][0] == 1 + 10 * RANK
        state = {"x": numpy.zeros(4 + RANK)}
        try:
            reader.load(state, number=1)
        except ckpt.IncompatibleError as error:
            assert "resize=True" in str(error) and not state["x"].any()
        else:
            sys.exit("it loaded on one rank")
    """
    with ckpt.Saver(root) as writer:
        succeed(*processes.start_ranks(2, script))
        writer.save({}, step=3)  # it has not been fenced


def test_an_object_that_mirrors_a_changed_model_is_refused(root):
    class Average:
        def __init__(self, model):
            self.weights = [weight.detach().clone() for weight in model.parameters()]

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights = state["weights"]

    def state_of(layers):
        model = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(layers)])
        return {"model": model, "average": Average(model)}

    with ckpt.Saver(root) as saver:
        saver.save(state_of(1), step=1)
        assert saver.load(state_of(1), strict=False).missing == []
        with pytest.raises(ckpt.IncompatibleError, match="average.weights lists other weights"):
            saver.load(state_of(2), strict=False)
