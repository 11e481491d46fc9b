"""What a state may hold, and what a load does to it."""

import collections
import copy
import datetime
import enum
import math
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from rig import command, stored_names
from runs import assert_same
from torch import nn

import ckpt
from ckpt._engine.load import Candidate
from ckpt._reader import reading
from ckpt._state.stored.reading import NothingToApply, read_values

State = dict[Any, Any]

TORCH_DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)
NUMPY_DTYPES: list[Any] = [
    *"?bBhHiIlLefdgFDG",
    ">f4",
    "M8[s]",
    "U3",
    "S5",
    [("a", "<i2"), ("b", "<f8", (2,))],
]
NUMPY_DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


def save(root: Path, state: State, allow_pickle: bool = False) -> None:
    with ckpt.Saver(root, allow_pickle=allow_pickle) as saver:
        saver.save(state, step=1)


def load_everything(root: Path) -> State:
    """Returns new values, as a plug-in gets them."""
    state: State = {}

    def stage(candidate: Candidate) -> NothingToApply:
        state.update(read_values(candidate, candidate.values(0), lambda _: True))
        return NothingToApply()

    with reading(ckpt.Reader(root)) as session:
        session.load(stage, None)
    return state


def raw(tensor: torch.Tensor) -> list[int]:
    return tensor.reshape(-1).view(torch.uint8).tolist()


def new_model(seed: int, width: int = 4) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int = 2) -> None:
    def closure() -> Any:
        optimizer.zero_grad()
        inputs = torch.arange(15.0).reshape(5, 3).cos().to(next(model.parameters()).dtype)
        loss = model(inputs).square().sum()
        loss.backward()
        return loss.detach()

    for _ in range(steps):
        optimizer.step(closure)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype(root: Path) -> None:
    def make(seed: int) -> State:
        torch.manual_seed(seed)
        state = {}
        for dtype in TORCH_DTYPES:
            data = torch.randint(2 if dtype is torch.bool else 256, (6 * dtype.itemsize,), dtype=torch.uint8)
            full = data.view(dtype).view(2, 3)
            state[str(dtype)] = [full, data.clone().view(dtype)[0], full[:0]]
        return state

    saved, filled = make(1), make(2)
    save(root, saved)
    ckpt.Reader(root).load(filled)
    for loaded in (filled, load_everything(root)):
        for key, tensors in saved.items():
            for got, want in zip(loaded[key], tensors, strict=True):
                assert (got.dtype, got.shape, raw(got)) == (want.dtype, want.shape, raw(want)), key


def test_every_numpy_dtype(root: Path) -> None:
    def make(seed: int) -> State:
        data = np.random.default_rng(seed).integers(2, size=200, dtype=np.uint8)
        return {i: np.frombuffer(data, dtype, 6).reshape(2, 3).copy() for i, dtype in enumerate(NUMPY_DTYPES)}

    saved, filled = make(1), make(2)
    save(root, saved)
    ckpt.Reader(root).load(filled)
    for loaded in (filled, load_everything(root)):
        for i, want in saved.items():
            assert (loaded[i].dtype, loaded[i].shape, loaded[i].tobytes()) == (
                want.dtype,
                (2, 3),
                want.tobytes(),
            )


@pytest.mark.parametrize("background", [False, True])
def test_views_are_saved_and_filled_in_place(root: Path, background: bool) -> None:
    def make(seed: int) -> State:
        torch.manual_seed(seed)
        return {
            "transposed": torch.randn(300, 500).t(),
            "stepped": torch.randn(10, 10)[1::2, 3:],
            "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
            "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
            "parameter": nn.Parameter(torch.randn(3, 2).t()),
            "reversed": torch.randn(7).numpy()[::-1],
            "fortran": np.asfortranarray(torch.randn(3, 4).numpy()),
            "scalar": torch.randn(()).numpy(),
            "large": torch.randn(12_000_001),
        }

    with ckpt.Saver(root) as saver:
        saver.save(make(1) | {"expanded": torch.ones(1).expand(3)}, step=1, background=background)
        state = make(2)
        before = dict(state)
        saver.load(state)
    for key, want in make(1).items():
        assert state[key] is before[key]
        assert (state[key] == want).all(), key
    assert load_everything(root)["expanded"].tolist() == [1, 1, 1]


def test_plain_values_keep_their_types(root: Path) -> None:
    values = [
        *(
            None,
            True,
            2**80,
            -0.0,
            1e-320,
            math.inf,
            "é\ud800",
            "$tensor",
            b"\x00\xff",
            bytearray(b"a"),
            1 - 2j,
        ),
        *((1, (2, [3])), {1, 2}, frozenset("a"), range(1, 9, 2), Path("a/b"), datetime.timedelta(1, 2, 3)),
        *({}, [], {"$tensor": 1}, {1: "a", "1": "b", (2, None): "c", 0.5: "d"}, collections.Counter("aab")),
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1], 5)),
        *(np.float32(0.1), np.float64(2), np.int8(-1), np.True_, np.str_("ab"), np.str_(""), np.dtype("u2")),
        *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), math.nan),
    ]
    save(root, {"values": values, 7: "seven", "__metadata__": torch.ones(1)})
    history: list[object] = ["old"]
    state: State = {"values": history, 7: None, "__metadata__": None}
    ckpt.Reader(root).load(state)
    assert state["values"] is history
    assert [(type(value), repr(value)) for value in history] == [
        (type(value), repr(value)) for value in values
    ]
    assert (state[7], state["__metadata__"].item()) == ("seven", 1)


def test_paths_that_are_spelled_alike_stay_apart(root: Path) -> None:
    def make(*values: float) -> State:
        a, b, c = map(torch.tensor, values)
        return {"a.1": a, "a": {1: b, "1": (c, values[0])}}

    save(root, make(1.0, 2.0, 3.0))
    state = make(0.0, 0.0, 0.0)
    ckpt.Reader(root).load(state)
    assert state == make(1.0, 2.0, 3.0)


class Colour(enum.IntEnum):
    RED = 1


def test_what_cannot_be_encoded_is_refused_by_path(root: Path) -> None:
    circle: list[object] = []
    circle.append(circle)
    bad = {
        "enum": Colour.RED,
        "sparse": torch.eye(2).to_sparse(),
        "objects": np.array([None]),
        "key": {int: 1},
    }
    with ckpt.Saver(root) as saver:
        with pytest.raises(ckpt.UsageError) as refused:
            saver.save({"deep": [bad], "meta": torch.empty(1, device="meta"), "circle": circle}, step=1)
        for path in (*(f"deep.0.{key}" for key in bad), "meta", "circle.0"):
            assert f"{path} is " in str(refused.value)
        assert saver.load({}) is None


def test_pickle_needs_consent_on_both_sides(root: Path) -> None:
    save(root, {"colour": Colour.RED, "sparse": torch.eye(2).to_sparse(), "n": 1}, allow_pickle=True)
    state: State = {"colour": None, "sparse": torch.zeros(2, 2).to_sparse()}
    with pytest.raises(ckpt.IncompatibleError, match="colour is pickled"):
        ckpt.Reader(root).load(state)
    ckpt.Reader(root).load({"n": 0})
    ckpt.Reader(root, allow_pickle=True).load(state)
    assert state["colour"] is Colour.RED
    assert_same(state["sparse"].to_dense(), torch.eye(2))


def test_pickle_does_not_stand_in_for_weights_without_data(root: Path) -> None:
    offloaded = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1, device="meta"))
    with pytest.raises(ckpt.UsageError, match=r"model\.1\.weight is a tensor on the meta device"):
        save(root, {"model": offloaded}, allow_pickle=True)


def test_tied_weights_are_stored_once(root: Path) -> None:
    weight = torch.arange(4.0)
    save(root, {"a": weight, "b": weight.detach(), "head": weight[:2], "other": torch.ones(4)})
    assert stored_names(root, 1) == ["a", "head", "other"]
    everything = load_everything(root)
    assert everything["a"] is everything["b"]

    apart, tied = {"a": torch.zeros(4), "b": torch.zeros(4)}, torch.zeros(4)
    ckpt.Reader(root).load(apart)
    assert_same(apart, {"a": weight, "b": weight})
    with pytest.raises(ckpt.IncompatibleError, match="other is tied to a"):
        ckpt.Reader(root).load({"a": tied, "other": tied})
    assert not tied.any()


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor", "NAdam", "LBFGS"])
def test_a_fresh_optimizer_and_scheduler_go_on_exactly(root: Path, name: str) -> None:
    def make(seed: int) -> State:
        model = new_model(seed)
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        return {"model": model, "nested": {"optimizer": optimizer, "scheduler": scheduler}}

    def advance(state: State) -> None:
        train(state["model"], state["nested"]["optimizer"])
        state["nested"]["scheduler"].step()

    original, resumed = make(1), make(2)
    advance(original)
    save(root, original)
    ckpt.Reader(root).load(resumed)
    for state in (original, resumed, original, resumed):
        advance(state)
    assert_same(resumed["model"].state_dict(), original["model"].state_dict())


def test_moments_keep_more_bits_than_their_weights(root: Path) -> None:
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, loaded = torch.optim.SGD([weight]), torch.optim.SGD([weight])
    saved.state[weight]["master"] = torch.full((2,), 1.0001)
    save(root, {"optimizer": saved})
    ckpt.Reader(root).load({"optimizer": loaded})
    assert_same(loaded.state[weight], saved.state[weight])


def test_a_failed_load_names_every_misfit_and_changes_nothing(root: Path) -> None:
    model = new_model(1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    save(
        root,
        {
            "model": model,
            "optimizer": optimizer,
            "n": 1,
            "t": torch.ones(2),
            "d": {"x": torch.ones(1), "y": 1},
        },
    )

    model = new_model(2, width=5).append(nn.PReLU())  # type: ignore[operator]
    state: State = {"model": model, "optimizer": torch.optim.SGD(list(model.parameters())[:-1]), "n": 0}
    state |= {"t": torch.zeros(2, dtype=torch.int32), "d": {"x": torch.zeros(1)}, "new": 0}
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ckpt.IncompatibleError) as failed:
        ckpt.Reader(root).load(state)
    for misfit in (
        "model.0.weight is F32 [5, 3] here, and F32 [4, 3] in",
        "model.2.weight is F32 [2, 5] here",
        "model.3.weight is not in the checkpoint",
        "optimizer is SGD here, and Adam in",
        "t is I32 [2] here",
        "d.y is in the checkpoint, and not in the state",
        "new is not in the checkpoint",
    ):
        assert misfit in str(failed.value)
    assert_same(model.state_dict(), before)
    assert (state["n"], state["d"]["x"].item(), state["optimizer"].state) == (0, 0, {})


class Counter:
    def __init__(self, count: int, limit: int = 9) -> None:
        self.count, self.limit = torch.tensor(count), limit

    def state_dict(self) -> State:
        return {"count": self.count}

    def load_state_dict(self, state: State) -> None:
        self.count.copy_(state["count"])
        if self.count > self.limit:
            raise ValueError("too high")


def test_an_object_that_refuses_its_state_undoes_the_load(root: Path) -> None:
    model = new_model(1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    save(root, {"model": model, "optimizer": optimizer, "a": Counter(5), "b": Counter(5), "n": 1})

    model = new_model(2)
    state: State = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.5), "n": 0}
    state |= {"a": Counter(1), "b": Counter(2, limit=3)}
    generator = torch.get_rng_state()
    with pytest.raises(ckpt.IncompatibleError, match="b refused its stored state.*too high"):
        ckpt.Reader(root).load(state, generators=True)
    assert_same(torch.get_rng_state(), generator)
    assert_same(model.state_dict(), new_model(2).state_dict())
    assert (state["a"].count, state["b"].count, state["n"]) == (1, 2, 0)
    assert (state["optimizer"].state, state["optimizer"].param_groups[0]["lr"]) == ({}, 0.5)


class WithExtraState(nn.Linear):
    notes: object = None

    def get_extra_state(self) -> object:
        return self.notes

    def set_extra_state(self, state: object) -> None:
        if state == "bad":
            raise ValueError(state)
        self.notes = state


def test_extra_state_of_a_module(root: Path) -> None:
    saved, loaded = WithExtraState(2, 2), WithExtraState(2, 2)
    saved.notes, loaded.notes = torch.ones(3), torch.zeros(1)
    save(root, {"model": saved})
    ckpt.Reader(root).load({"model": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())

    other = WithExtraState(2, 2)
    other.notes = "bad"
    save(root, {"model": other})
    with pytest.raises(ckpt.IncompatibleError):
        ckpt.Reader(root).load({"model": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())


def test_autograd_notices_a_load(root: Path) -> None:
    weight = torch.ones(2, requires_grad=True)
    save(root, {"w": weight})
    loss = weight.square().sum()
    ckpt.Reader(root).load({"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.backward(loss)


def test_generators(root: Path) -> None:
    def make() -> State:
        return {
            "t": torch.Generator(),
            "n": np.random.default_rng(),
            "l": np.random.RandomState(),
            "p": random.Random(),
        }

    def draw(own: State) -> list[float]:
        shared = [random.gauss(0, 1), np.random.randn(), torch.rand(1).item()]
        return [*shared, torch.rand(1, generator=own["t"]).item(), *(own[key].random() for key in "nlp")]

    saved, loaded = make(), make()
    draw(saved)
    save(root, saved)
    want = draw(saved)
    ckpt.Reader(root).load(loaded)
    got = draw(loaded)
    assert got[3:] == want[3:] and not set(got[:3]) & set(want[:3])
    ckpt.Reader(root).load(loaded, generators=True)
    assert draw(loaded) == want


def test_the_command_and_safetensors_read_it(root: Path, tmp_path: Path) -> None:
    model = new_model(1).bfloat16()
    save(root, {"model": model, "lr": 0.5})
    save(root, {"model": new_model(2).bfloat16(), "lr": 0.5})
    want = {f"model.{key}": value for key, value in model.state_dict().items()}
    assert_same(safetensors.torch.load_file(root / "ckpt-00000001/tensors/tensors.safetensors"), want)
    assert '"lr": 0.5' in (root / "ckpt-00000001/values/value.json").read_text()

    assert "model.0.weight" in command("show", root)
    assert "model.0.weight" in command("diff", root, 1, 2)
    command("export", root, tmp_path / "out.safetensors", "--number", 1)
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), want)


def test_plain_values_need_neither_torch_nor_numpy(root: Path) -> None:
    script = """
import sys, ckpt
with ckpt.Saver(sys.argv[1]) as saver:
    for step in saver.steps({"n": 1}, 2): pass
    assert saver.load({"n": 0}, generators=True)
assert not {"torch", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, root], check=True)
