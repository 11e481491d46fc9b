"""The loop."""

import itertools
import random
import signal
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from rig import outage, stored_steps, wait_until
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt


def test_it_saves_on_schedule_and_at_the_end(root: Path) -> None:
    seen = []
    for total in (5, 5, 3, 8):
        with ckpt.Saver(root) as saver:
            steps = saver.steps({}, total, every=2)
            for step in steps:
                seen.append(step)
                steps.metrics["loss"], steps.epoch = 1 / (step + 1), step // 3
            assert stored_steps(root)[-1] >= total
    assert seen == [*range(8)]
    assert stored_steps(root) == [2, 4, 5, 6, 8]
    assert steps.resumed and (steps.resumed.step, steps.resumed.epoch, steps.resumed.metrics) == (
        5,
        1,
        {"loss": 0.2},
    )


def test_an_old_score_does_not_displace_the_best(root: Path) -> None:
    with ckpt.Saver(root, keep=ckpt.Keep(best=1, best_by="held_out:min")) as saver:
        steps = saver.steps({}, 5, every=1)
        for step in steps:
            if step == 1:
                steps.metrics["held_out"] = 0.1
    assert stored_steps(root) == [2, 5]


@pytest.mark.parametrize(("offset", "warnings"), [(0, 1), (1, 0)])
def test_a_score_from_before_the_saved_step_is_pointed_out(root, caplog, offset, warnings):
    with ckpt.Saver(root, keep=ckpt.Keep(best=1, best_by="held_out:min")) as saver:
        steps = saver.steps({}, 10, every=3)
        for step in steps:
            if (step + offset) % 3 == 0:
                steps.metrics["held_out"] = 1 / (step + 1)
    assert caplog.text.count("an earlier step's 'held_out'") == warnings


def test_it_saves_by_the_clock(root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    now = 0.0
    monkeypatch.setattr("ckpt._schedule.time", types.SimpleNamespace(monotonic=lambda: now))
    with ckpt.Saver(root) as saver:
        for step in saver.steps({}, 4, every_seconds=1):
            now += 1.1 if step == 1 else 0.1
    assert stored_steps(root) == [2, 4]


def test_an_unfinished_step_is_not_saved(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        for step in saver.steps({}, 9, every=2):
            if step == 3:
                break
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert stored_steps(root) == [2]


def test_sigterm_saves_and_stops(root: Path) -> None:
    state = {"done": 0}
    with pytest.raises(ckpt.Stopped) as stopped, ckpt.Saver(root) as saver:
        for step in saver.steps(state, 100, every=50):
            if step == 6:
                signal.raise_signal(signal.SIGTERM)
            state["done"] += 1
    assert (stopped.value.step, stopped.value.code) == (7, 75)
    loaded = {"done": 0}
    assert ckpt.Reader(root).load(loaded).step == loaded["done"] == 7


@pytest.mark.parametrize("background", [False, True])
def test_it_trains_through_a_few_failed_saves(
    root: Path, caplog: pytest.LogCaptureFixture, background: bool
) -> None:
    with ckpt.Saver(root) as saver:
        saver.save({}, step=0)
        steps = iter(saver.steps({}, 30, every=1, background=background))
        for _ in range(2):
            with outage(root):
                assert len([*itertools.islice(steps, 2)]) == 2
            assert len([*itertools.islice(steps, 4)]) == 4
        assert "training goes on" in caplog.text
        with outage(root):
            with pytest.raises(ckpt.Error, match="save checkpoint"):
                assert len([*itertools.islice(steps, 7)]) < 7
            if background:
                with pytest.raises(ckpt.Error):
                    saver.wait()


def test_with_a_cache_it_trains_through_an_outage(
    root: Path, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    with ckpt.Saver(root, cache_dir=tmp_path / "cache") as saver:
        saver.save({}, step=0)
        saver.wait()
        steps = iter(saver.steps({}, 8, every=1, max_failed_saves=0))
        with outage(root):
            for step in itertools.islice(steps, 6):
                if step > 0:
                    wait_until(lambda: (lag := saver.lag()) and lag.error)
        list(steps)
    assert stored_steps(root)[-1] == 8
    assert caplog.messages[0].startswith("a checkpoint is in the cache, but its upload failed")


def test_a_failed_last_save_is_raised(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        saver.save({}, step=0)
        steps = saver.steps({}, 1)
        with outage(root), pytest.raises(ckpt.Error):
            list(steps)


def test_an_optimizers_state_dict_is_refused(root: Path) -> None:
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.UsageError, match="run.optimizer is an optimizer's"):
        saver.steps({"run": {"model": model.state_dict(), "optimizer": optimizer.state_dict()}}, 1)


def test_being_fenced_ends_it(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        steps = saver.steps({}, 100, every=1, max_failed_saves=100)
        ckpt.Saver(root).close()
        with pytest.raises(ckpt.FencedError):
            list(steps)
        assert steps.step == 2


def test_it_warns_of_keys_that_would_be_dropped(root: Path, caplog: pytest.LogCaptureFixture) -> None:
    with ckpt.Saver(root) as saver:
        saver.save({"a": 1, "b": 2}, step=1)
        saver.steps({"a": 0}, 2)
    assert "lacks ['b']" in caplog.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(("workers", "stops"), [(0, range(1, 10)), (2, (2, 4, 5))])
def test_a_shuffled_loader_resumes_at_any_step(tmp_path: Path, workers: int, stops: list[int]) -> None:
    def run(root: Path, total: int) -> list[Any]:
        torch.manual_seed(0)
        random.seed(0)
        loader = StatefulDataLoader(range(8), batch_size=2, shuffle=True, num_workers=workers)
        drawn: list[Any] = []

        def epochs() -> Iterator[torch.Tensor]:
            while True:
                yield from loader

        with ckpt.Saver(root) as saver:
            steps, batches = saver.steps({"data": loader, "drawn": drawn}, total), epochs()
            random.random()  # as set-up code may
            for _ in steps:
                drawn.append((next(batches).tolist(), torch.rand(1).item(), random.random()))
        return drawn

    for stop in stops:
        run(tmp_path / "broken", stop)
    assert run(tmp_path / "broken", 10) == run(tmp_path / "unbroken", 10)
