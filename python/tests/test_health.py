"""Values that are not finite, and replicas that differ. The ranks run health_ranks.py."""

import json
import math
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import BINARY, command, stored_steps
from runs import assert_same, mlp, train
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
EIGHT_BITS = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]


def new_state():
    torch.manual_seed(0)
    model = mlp()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def poison(tensor, value=math.nan):
    tensor.detach().view(-1)[0] = value


def test_one_planted_value_is_found_in_any_type(root):
    rng = random.Random(0)
    with ckpt.Saver(root, compress=True, incremental=True) as saver:
        for dtype in TYPES + EIGHT_BITS:
            values = torch.rand(rng.randrange(8, 100_000)) + 1
            assert saver.save({"x": values.to(dtype)}, step=1).unhealthy is None
            values[rng.randrange(len(values))] = math.nan if dtype in EIGHT_BITS else -math.inf
            saved = saver.save({"x": values.to(dtype)}, step=2)
            assert saved.unhealthy.startswith("x is")
            assert not saved.diverged


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("where", ["model.2.weight", "optimizer.state.model.2.weight.exp_avg_sq"])
def test_a_loop_stops_and_a_restart_goes_on_from_the_last_healthy_step(
    tmp_path, root, caplog, where, background
):
    def run(root, poisoned_step):
        state = new_state()
        weight = state["model"][2].weight
        with ckpt.Saver(root, keep=ckpt.Keep(last=1), cache_dir=tmp_path / "cache") as saver:
            for step in saver.steps(state, 20, every=3, background=background):
                train(*state.values())
                if step == poisoned_step:
                    poison(
                        weight
                        if where.startswith("model")
                        else state["optimizer"].state[weight]["exp_avg_sq"],
                        math.inf,
                    )
        return state["model"].state_dict()

    with pytest.raises(ckpt.DivergedError, match=f"by step 9 .*: {where} is .* the last healthy step is 6"):
        run(root, 8)
    assert [(c.step, c.diverged) for c in ckpt.Reader(root).list()] == [(6, False), (9, True)]
    assert ckpt.Reader(root).load(new_state(), number=3).unhealthy
    assert ckpt.Reader(root).load(new_state(), number="healthy").step == 6
    caplog.clear()
    assert_same(run(root, None), run(tmp_path / "unbroken", None))
    assert "passing over a diverged checkpoint" in caplog.text


def test_a_loop_does_not_wait_for_its_next_save_to_stop(root):
    state = new_state()
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.DivergedError, match="no healthy checkpoint"):
        steps = saver.steps(state, 10**9, every=1000)
        for _ in steps:
            poison(state["model"][0].bias)
            if steps.step == 1000:
                saver.wait()
    assert steps.step == 1001
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.DivergedError, match="load its number"):
        saver.steps(new_state(), 10)


def heal(root, diverges, *, stop_after_attempt=None):
    """diverges takes the step and the learning rate."""
    state, attempts = new_state(), []

    def lower_the_rate(attempt):
        attempts.append((steps.step, attempt))
        state["optimizer"].param_groups[0]["lr"] /= 10

    with ckpt.Saver(root, keep=ckpt.Keep(last=1)) as saver:
        steps = saver.steps(state, 12, every=4, on_diverged=lower_the_rate)
        for step in steps:
            if len(attempts) == stop_after_attempt:
                break
            train(*state.values())
            settings = state["optimizer"].param_groups
            if diverges(step, settings[0]["lr"]):
                poison(state["model"][0].bias)
    return attempts, state["model"].state_dict()


@pytest.mark.parametrize(("at", "back_to"), [(0, 0), (6, 4), (11, 8)])
def test_a_loop_heals_itself_and_that_survives_a_restart(tmp_path, root, at, back_to):
    def diverges(step, rate):
        return step == at and rate > 2e-5

    attempts, weights = heal(root, diverges)
    assert attempts == [(back_to, 1), (back_to, 2)]
    assert all(weight.isfinite().all() for weight in weights.values())
    assert stored_steps(root) == [12]
    heal(tmp_path / "broken", diverges, stop_after_attempt=1)
    assert_same(heal(tmp_path / "broken", diverges), ([(back_to, 1)], weights))


def test_a_mean_takes_a_healed_step_once(tmp_path, root):
    state, faults = new_state(), [2]
    with ckpt.Saver(root) as saver:
        for step in saver.steps(state, 3, every=1, on_diverged=lambda _: faults.clear()):
            if step in faults:
                poison(state["model"][0].bias)
    steps = {c.number: c.step for c in ckpt.Reader(root).list()}
    averaged = ckpt.Reader(root).export(tmp_path / "mean.safetensors", average="last=3").averaged
    assert [steps[number] for number in averaged] == [1, 2, 3]


def test_a_copy_and_a_pin_of_the_latest_take_what_a_restart_would(tmp_path, root):
    state = new_state()
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        poison(state["model"][0].bias)
        saver.save(state, step=2)
    command("cp", root, tmp_path / "copy", "--number", "latest")
    command("pin", root, "latest")
    assert stored_steps(tmp_path / "copy") == [1]
    assert [c.pinned for c in ckpt.Reader(root).list()] == [True, False]


def test_a_lazy_module_heals_before_its_first_periodic_save(root):
    model, faults = nn.LazyLinear(2), [3]
    with ckpt.Saver(root) as saver:
        for step in saver.steps({"model": model}, 8, every=5, on_diverged=lambda _: faults.clear()):
            model(torch.ones(3))
            if step in faults:
                poison(model.weight)
    assert not faults and model.weight.isfinite().all()


def test_a_stateful_loader_heals_back_to_before_its_first_batch(tmp_path):
    def batches_of(root, poisoned_steps):
        state = new_state() | {"data": StatefulDataLoader(range(12), batch_size=2, shuffle=True)}
        batches, seen = (batch for _ in range(9) for batch in state["data"]), {}
        with ckpt.Saver(root) as saver:
            for step in saver.steps(state, 8, every=3, on_diverged=lambda _: poisoned_steps.clear()):
                seen[step] = next(batches).tolist(), torch.rand(1).item()
                if step in poisoned_steps:
                    poison(state["model"][0].bias)
        return seen

    assert batches_of(tmp_path / "healed", [1]) == batches_of(tmp_path / "unbroken", [])


def test_healing_keeps_what_the_script_has_set_and_the_steps_before(root):
    def run(total, **options):
        state = new_state() | {"rate": 1}
        with ckpt.Saver(root, keep=ckpt.Keep(last=3)) as saver:
            steps = saver.steps(state, total, every=1, **options)
            state["rate"] = total
            for step in steps:
                rates.append(state["rate"])
                if step == 4:
                    poison(state["model"][0].bias)

    rates = []
    run(4)
    with pytest.raises(ckpt.DivergedError):
        run(5, on_diverged=print)
    assert rates[4:] == [5] * 4
    assert sorted(set(stored_steps(root))) == [2, 3, 4, 5]
    with pytest.raises(ckpt.UsageError, match="takes the attempt"):
        run(5, on_diverged=lambda: None)


def test_a_scaler_that_skips_every_step_is_a_divergence(root):
    state = new_state() | {"scaler": torch.amp.GradScaler("cpu")}
    model, optimizer, scaler = state.values()
    with (
        ckpt.Saver(root, keep=ckpt.Keep(last=2)) as saver,
        pytest.raises(ckpt.DivergedError, match="scaler skips every step"),
    ):
        for step in saver.steps(state, 200, every=20):
            scaler.scale(model(torch.ones(4)).sum() * (math.inf if step >= 50 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [(c.step, bool(c.unhealthy)) for c in ckpt.Reader(root).list()] == [
        (40, False),
        (60, False),
        (80, True),
        (100, True),
    ]


def test_a_loop_gives_up_at_one_place_but_not_at_many(tmp_path, root):
    with pytest.raises(ckpt.DivergedError, match=r"gave up after 3 attempts: .* the last healthy step is 4"):
        heal(root, lambda step, _: step == 6)
    assert "diverged" in ckpt.status(root)[0].problem
    attempts, _ = heal(tmp_path / "many", lambda step, rate: rate > 2e-5 / 100 ** (step // 4))
    assert attempts == [(step, attempt) for step in (0, 4, 8) for attempt in (1, 2)]


def test_other_tensors_neither_stop_nor_fall_back(root):
    state = new_state() | {"history": torch.ones(9), "bare": np.ones(4)}
    state["model"].register_buffer("statistic", torch.ones(2))
    with ckpt.Saver(root, keep=ckpt.Keep(last=2)) as saver:
        for step in saver.steps(state, 9, every=1):
            if step == 2:
                poison(state["history"])
                poison(state["model"].statistic)
            if step == 5:
                state["bare"] *= np.inf
        assert saver.load(state).step == 9
    assert [(c.step, bool(c.unhealthy)) for c in ckpt.Reader(root).list()] == [
        (2, False),
        (5, True),
        (8, True),
        (9, True),
    ]


def test_what_is_not_finite_by_design_is_no_alarm(root):
    def run(total):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).half()
        model.register_buffer("mask", torch.full((8, 8), -math.inf).triu(1))
        model.transitions = nn.Parameter(torch.tensor([1, 2, 3, 4, 5, -math.inf]))
        weights = [nn.Parameter(torch.ones(4))]
        state = {
            "model": model,
            "observer": torch.ao.quantization.MinMaxObserver(),
            "best": torch.tensor(math.inf),
        }
        state |= {
            "weights": weights,
            "optimizer": torch.optim.Adam(weights),
            "scaler": torch.amp.GradScaler("cpu", 2.0**20),
        }
        with ckpt.Saver(root) as saver:
            for step in saver.steps(state, total, every=1):
                state["scaler"].scale(model(weights[0].half()).float().sum()).backward()
                if step % 2:  # so that every other save holds gradients that have overflowed
                    state["scaler"].step(state["optimizer"])
                    state["scaler"].update()
                    state["optimizer"].zero_grad()
        return state["scaler"].get_scale()

    run(7)
    assert run(20) < 2**18
    assert [c.unhealthy for c in ckpt.Reader(root).list()] == [None] * 20


def test_state_dicts_are_judged_by_their_keys(root):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with ckpt.Saver(root) as saver:
        poison(model[1].running_var)
        assert not saver.save({"model": model.state_dict()}, step=1).diverged
        poison(model[0].weight)
        assert saver.save({"model": model.state_dict()}, step=2).diverged
        assert not saver.save({"model_history": model.state_dict()}, step=3).diverged


def test_a_buffer_that_only_its_name_tells_of_stops_nothing(tmp_path, root):
    model = nn.Linear(2, 2)
    model.register_buffer("edges", torch.tensor([-math.inf, *range(20), math.inf]))
    with ckpt.Saver(root) as saver:
        assert not saver.save({"model": model.state_dict()}, step=1).diverged
        poison(model.edges)
        assert not saver.save({"model": model.state_dict()}, step=2).diverged
        ckpt.Reader(root).export(tmp_path / "model.safetensors")
        command("import", tmp_path / "imported", tmp_path / "model.safetensors")
        assert not ckpt.Reader(tmp_path / "imported").list()[0].diverged
        model.edges.fill_(math.nan)
        assert saver.save({"model": model.state_dict()}, step=3).diverged


def test_a_parameter_that_is_infinite_by_design_can_still_diverge(root):
    model = nn.Linear(8, 8, bias=False)
    poison(model.weight, -math.inf)
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.DivergedError, match="last healthy step is 2"):
        for step in saver.steps({"model": model}, 6, every=1):
            if step == 2:
                model.weight.detach().fill_(math.nan)


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_mask_among_the_parameters_needs_no_load_to_be_known(root, loads_first):
    model = nn.Linear(2, 2)
    with ckpt.Saver(root) as saver:
        if loads_first:
            saver.load({"model": model})
        model.mask = nn.Parameter(torch.full((8, 8), -math.inf).triu(1), requires_grad=not loads_first)
        assert not saver.save({"model": model}, step=1).unhealthy


def test_every_view_of_a_run_tells_of_it(root):
    state, events = new_state(), []
    with ckpt.Saver(root, events=events.append) as saver, pytest.raises(ckpt.DivergedError):
        for step in saver.steps(state, 2, every=1):
            if step == 1:
                poison(state["model"][0].bias)
    assert [(e.step, type(e.error)) for e in events if e.kind == "unhealthy"] == [(2, ckpt.DivergedError)]
    assert "DIVERGED" in command("ls", root)
    for view in (("show", root), ("status", root), ("report", root), ("diff", root, 1, 2)):
        assert "model.0.bias is NaN in 1 of 4 values" in command(*view), view
    verified = subprocess.run([BINARY, "verify", "--json", root], capture_output=True, check=False)
    assert (verified.returncode, [r["ok"] for r in json.loads(verified.stdout)]) == (8, [True, False])


def test_replicas_on_three_ranks(processes):
    processes.run_file(
        3, Path(__file__).with_name("health_ranks.py"), "flips", "by_design", "one_rank_fails", "heals"
    )


@pytest.mark.long
def test_hybrid_shards_on_six_ranks(processes):
    processes.run_file(6, Path(__file__).with_name("health_ranks.py"), "hybrid_shards")
