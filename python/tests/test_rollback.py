"""Going back to an older checkpoint."""

import signal
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from rig import Processes, flip_last_byte, outage, remote_root, stored_steps, succeed

import ckpt


def state_at(step: int) -> dict[str, Any]:
    return {"w": np.full(64, step), "frozen": np.arange(1 << 18), "step": step}


def step_of(state: dict[str, Any]) -> int:
    assert (state["w"] == state["step"]).all()
    return state["step"]


def resumed_step(root: Path | str, **options: object) -> int:
    state = state_at(0)
    with ckpt.Saver(root, **options) as saver:
        assert saver.load(state).step == step_of(state)
    return step_of(state)


def save_steps(saver: ckpt.Saver, *steps: int) -> None:
    for step in steps:
        saver.save(state_at(step), step=step, background=True)


def abandoned_steps(root: Path | str) -> list[int]:
    return [checkpoint.step for checkpoint in ckpt.Reader(root).list() if checkpoint.abandoned]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("incremental", [False, True])
def test_no_restart_or_fallback_reaches_an_abandoned_checkpoint(
    root: Path, tmp_path: Path, cached: bool, incremental: bool
) -> None:
    options = {"incremental": incremental, "cache_dir": tmp_path / "cache" if cached else None}
    state = state_at(3)
    with ckpt.Saver(root, **options) as saver:
        save_steps(saver, 1, 2, 3)
        assert saver.rollback(state, "step=2").number == step_of(state) == 2
        assert saver.wait() is None
    assert abandoned_steps(root) == [3]
    assert resumed_step(root, **options) == 2

    with ckpt.Saver(root, **options) as saver:
        saver.load(state)
        newest = saver.save(state_at(4), step=4)
    assert resumed_step(root) == 4
    flip_last_byte(root, newest.number)
    assert resumed_step(root) == 2


@pytest.mark.parametrize("variable", ["CKPT_TEST_S3", "CKPT_TEST_HDFS"])
def test_the_saver_stays_the_writer_and_prunes_the_bad_branch(variable: str) -> None:
    root = remote_root(variable)
    with ckpt.Saver(root, keep=ckpt.Keep(last=2)) as saver:
        save_steps(saver, 1, 2, 9)
        saver.rollback(state_at(9), 2)
        save_steps(saver, 3)
    assert stored_steps(root) == [2, 3]


def test_a_rollback_from_outside_fences_and_can_be_undone(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        save_steps(saver, 1, 2, 3)
        saver.wait()
        assert [c.step for c in ckpt.rollback(root, 1, dry_run=True).abandons] == [2, 3]
        saver.save(state_at(4), step=4)
        result = ckpt.rollback(root, "step=2")
        with pytest.raises(ckpt.FencedError):
            saver.save(state_at(5), step=5)
    assert result.step == resumed_step(root) == 2
    assert [c.step for c in result.abandons] == abandoned_steps(root) == [3, 4]
    ckpt.rollback(root, result.abandons[-1].number)
    assert (resumed_step(root), abandoned_steps(root)) == (4, [])


def test_a_refused_rollback_changes_nothing(root: Path) -> None:
    state = state_at(3)
    with ckpt.Saver(root) as saver:
        for step in (1, 2, 3):
            saver.save(state_at(step), step=step)
        flip_last_byte(root, 1)
        refusals = {
            1: ckpt.CorruptError,
            99: ckpt.NoCheckpointError,
            "step=7": ckpt.NoCheckpointError,
            "soon": ckpt.UsageError,
            0: ckpt.UsageError,
            None: ckpt.UsageError,
        }
        for number, refusal in refusals.items():
            with pytest.raises(refusal):
                saver.rollback(state, number)
            with pytest.raises(refusal):
                ckpt.rollback(root, number)
        with pytest.raises(ckpt.IncompatibleError):
            saver.rollback({"w": np.zeros(1)}, 2)
        assert (step_of(state), abandoned_steps(root)) == (3, [])
        saver.save(state_at(4), step=4)
    assert resumed_step(root) == 4


def test_an_object_that_refuses_its_state_calls_the_rollback_off(root: Path) -> None:
    class Stubborn:
        def __init__(self, value: int) -> None:
            self.value = value

        def state_dict(self) -> dict[str, int]:
            return {"value": self.value}

        def load_state_dict(self, state: dict[str, int]) -> None:
            assert state["value"] == self.value

    with ckpt.Saver(root) as saver:
        for step in (1, 2):
            saver.save({"s": Stubborn(step)}, step=step)
        with pytest.raises(ckpt.IncompatibleError, match="s refused"):
            saver.rollback({"s": Stubborn(2)}, 1)
    assert abandoned_steps(root) == []


@pytest.mark.parametrize("number", [1, "step=1"])
def test_it_hides_no_failure_of_an_earlier_save(root: Path, number: int | str) -> None:
    with ckpt.Saver(root) as saver:
        saver.save(state_at(1), step=1)
        with outage(root):
            save_steps(saver, 2)
            saver.load(state_at(0), number=1)  # it waits for that save
        saver.rollback(state_at(0), number)
        with pytest.raises(ckpt.Error, match="save checkpoint 2"):
            saver.wait()


@pytest.mark.parametrize("spike", [4, 7])
def test_the_loop_goes_on_from_the_checkpoint_with_later_changes(root: Path, spike: int) -> None:
    state = {"seen": [], "rate": 2}
    with ckpt.Saver(root) as saver:
        steps = saver.steps(state, 8, every=2)
        for step in steps:
            state["seen"].append((step, state["rate"]))
            steps.epoch = step
            if state["seen"][-1] == (spike, 2):
                saver.rollback(state, "step=2")
                state["rate"] = 1
    assert state["seen"] == [(0, 2), (1, 2), *((step, 1) for step in range(2, 8))]
    assert steps.resumed.step == 2
    assert [c.step for c in ckpt.Reader(root).list() if not c.abandoned] == [2, 4, 6, 8]


def test_the_loop_loads_what_a_rollback_left_out(root: Path) -> None:
    state, trained = {"seen": []}, []
    with ckpt.Saver(root) as saver:
        for step in saver.steps(state, 5, every=2):
            state["seen"].append(step)
            trained.append(step)
            if trained == [0, 1, 2, 3]:
                saver.rollback({}, 1)
    assert trained == [0, 1, 2, 3, 2, 3, 4]
    assert state["seen"] == [*range(5)]


def test_sigterm_in_the_step_of_a_rollback_stops_at_the_checkpoint(root: Path) -> None:
    with pytest.raises(ckpt.Stopped) as stopped, ckpt.Saver(root) as saver:
        for step in saver.steps({}, 9, every=2):
            if step == 5:
                signal.raise_signal(signal.SIGTERM)
                saver.rollback({}, 1)
    assert stopped.value.step == ckpt.Reader(root).load({}).step == 2


@pytest.mark.parametrize("cached", [False, True])
def test_ranks_roll_back_together_and_it_outlasts_a_kill(
    root: Path, processes: Processes, cached: bool
) -> None:
    opening = f"""
        import numpy as np, pytest
        saver = ckpt.Saver(ROOT, incremental=True, cache_dir=f"cache{{RANK}}" if {cached} else None)
        state = {{"w": np.full(4, 10 * RANK)}}
    """
    script = """
        steps = saver.steps(state, 9, every=1)
        for step in steps:
            if steps.resumed:
                assert step == 2 and (state["w"] == 10 * RANK + 2).all()
                os.kill(os.getpid(), signal.SIGKILL)
            state["w"] += 1
            if step == 3:
                with pytest.raises(ckpt.IncompatibleError):
                    saver.rollback({"w": np.full(4 + RANK, 0)}, 1)
                saver.rollback(state, "step=2")
    """
    assert [rank.wait() for rank in processes.start_ranks(2, opening + script)] == [-signal.SIGKILL] * 2
    assert abandoned_steps(root) == [3]
    script = """
        assert saver.load(state).step == 2 and (state["w"] == 10 * RANK + 2).all()
        saver.save(state, step=4)
        saver.close()
    """
    succeed(*processes.start_ranks(2, opening + script))
    assert stored_steps(root) == [1, 2, 3, 4]


def test_a_store_resumes_from_the_rollback(root: Path, tmp_path: Path) -> None:
    store = ckpt.Store(root, scratch=tmp_path)
    for step in (1, 2, 3):
        with store.save(step=step) as directory:
            (directory / "model").write_text(str(step))
    ckpt.rollback(root, 2)
    with store.restore() as found:
        assert (found.directory / "model").read_text() == "2"
    with pytest.raises(ckpt.NoCheckpointError, match="abandoned"), store.restore(number="step=3"):
        pass
    assert [c.abandoned for c in store.list()] == [False, False, True]
