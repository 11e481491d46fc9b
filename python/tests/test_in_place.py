"""Loads through a small window, and what a rank and a Reader keep in memory."""

import gc
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from rig import flip_last_byte, is_running, wait_until

import ckpt
from ckpt._engine import window


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "SLOT_SIZE", 1000)


def random_tensors(seed, fill):
    draw, tensors = random.Random(seed), {}
    for i in range(30):
        shape = [draw.choice([0, 1, 3, 7, 40]) for _ in range(draw.randrange(4))]
        tensor = fill(shape).to(draw.choice([torch.float32, torch.bfloat16, torch.complex128, torch.int8]))
        tensor = tensor.transpose(0, -1) if shape and draw.random() < 0.4 else tensor
        tensors[f"t{i}"] = (
            tensor.numpy() if tensor.dtype != torch.bfloat16 and draw.random() < 0.3 else tensor
        )
    return tensors


@pytest.mark.parametrize("seed", range(3))
def test_any_shape_and_layout_comes_through_the_window(root, seed):
    saved, state = random_tensors(seed, lambda s: 50 * torch.randn(s)), random_tensors(seed, torch.zeros)
    with ckpt.Saver(root, compress=seed == 1) as saver:
        saver.save(saved, step=1)
    with ckpt.Saver(root) as saver:
        saver.load(state, in_place=True)
        assert saver._session.host.memory.size <= 2 << 20
    assert all(torch.equal(torch.as_tensor(state[name]), torch.as_tensor(saved[name])) for name in saved)


def test_a_large_state_takes_only_the_window(root, monkeypatch):
    monkeypatch.setattr(window, "SLOT_SIZE", 1 << 20)
    with ckpt.Saver(root) as saver:
        saver.save({"w": torch.arange(1 << 23)}, step=1)
    state = {"w": torch.zeros(1 << 23, dtype=torch.int64)}
    with ckpt.Saver(root) as saver:
        saver.load(state, in_place=True)
        saver.wait()
        assert saver._session.host.memory.size == 4 << 20
    assert torch.equal(state["w"], torch.arange(1 << 23))


def trained(steps, width=40):
    torch.manual_seed(0)
    model = torch.nn.Linear(40, width)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(40)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def assert_same(state, wanted):
    for name in wanted:
        torch.testing.assert_close(state[name].state_dict(), wanted[name].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("steps_before", [0, 5])
def test_damage_falls_back(root, steps_before):
    with ckpt.Saver(root) as saver:
        for step in (1, 2):
            saver.save(trained(step), step=step)
        flip_last_byte(root, 2)
        state = trained(steps_before)
        assert saver.steps(state, 9, in_place=True).step == 1
        assert_same(state, trained(1))


def test_a_misfit_changes_nothing(root):
    with ckpt.Saver(root) as saver:
        saver.save(trained(1) | {"a": torch.ones(900), "b": torch.zeros(900)}, step=1)
        state, tied = trained(3), torch.full([900], 5.0)
        for more, problem in (
            ({"b": torch.zeros(901)}, r"\[901\] here"),
            ({"a": tied, "b": tied}, "is tied"),
        ):
            with pytest.raises(ckpt.IncompatibleError, match=problem) as refusal:
                saver.load(state | more, in_place=True)
            assert "overwritten" not in str(refusal.value)
        assert_same(state, trained(3))
        assert tied.eq(5).all()


def test_a_load_that_cannot_mend_damage_says_so(root, monkeypatch):
    monkeypatch.setattr(window, "SLOT_SIZE", 1 << 20)
    state = {"a": torch.zeros(1 << 21), "b": torch.zeros(1 << 21)}
    with ckpt.Saver(root) as saver:
        saver.save({"b": torch.ones(1 << 21)}, step=1)
        saver.save({name: tensor + 2 for name, tensor in state.items()}, step=2)
        flip_last_byte(root, 2)
        with pytest.raises(ckpt.Error, match="a holds part of a damaged checkpoint"):
            saver.load(state, in_place=True, strict=False)
        with pytest.raises(ckpt.CorruptError, match="partly overwritten"):
            saver.load(state, in_place=True, number=2)


def test_a_changed_model_loads_in_place(root):
    saved = trained(2)
    with ckpt.Saver(root) as saver:
        saver.save(saved | {"large": np.full(2000, 1e9)}, step=1)
    states = [trained(0, 50) for _ in range(2)]
    for state, in_place in zip(states, (False, True), strict=True):
        state["model"].bfloat16()
        ckpt.Reader(root).load(state, cast=True, resize=True, in_place=in_place)
    assert_same(*states)
    with pytest.raises(ckpt.IncompatibleError, match="too large"):
        ckpt.Reader(root).load({"large": np.zeros(2000, np.float16)}, cast=True, in_place=True)


class Own(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})


def test_a_rollback_reuses_the_state_of_any_plain_optimizer(root):
    weight = torch.ones(4, requires_grad=True)
    state = {"weight": weight, "optimizer": Own([weight])}
    moment = state["optimizer"].state[weight]["moment"] = torch.ones(4)
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        moment += 1
        saver.rollback(state, 1)
    assert state["optimizer"].state[weight]["moment"].data_ptr() == moment.data_ptr() and moment.eq(1).all()


def test_a_reader_keeps_its_agent_and_none_of_its_memory(root, monkeypatch):
    with ckpt.Saver(root) as saver:
        saver.save({"w": torch.ones(4)}, step=1)
        reader = ckpt.Reader(root)

        def agent_after_a_read():
            assert reader.read("w").eq(1).all()
            [session] = reader._spare._idle
            assert session.host.memory.size == 0
            return session.host.agent

        thread = threading.Thread(target=agent_after_a_read)
        thread.start()
        thread.join()
        first = reader._spare._idle[0].host.agent
        saver.save({"w": torch.ones(4), "new": 1}, step=2)
    assert reader.read("new") == pickle.loads(pickle.dumps(reader)).read("new") == 1
    assert agent_after_a_read() is first
    first.kill()
    first.wait()
    second = agent_after_a_read()
    monkeypatch.setenv("CHANGED", "1")
    third = agent_after_a_read()
    assert len({first.pid, second.pid, third.pid}) == 3
    reader = None
    gc.collect()
    wait_until(lambda: not is_running(second.pid) and not is_running(third.pid))


def test_a_long_list_costs_little_more_than_its_text(root):
    losses = [i / 7 for i in range(100_000)] + [float("inf"), None]
    state = {"losses": [], "pairs": ()}
    with ckpt.Saver(root) as saver:
        tracemalloc.start()
        saver.save({"losses": losses, "pairs": tuple(range(2000))}, step=1)
        saver.load(state)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert state == {"losses": losses, "pairs": tuple(range(2000))}
    assert peak < 100 * len(losses)
