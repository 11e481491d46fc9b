"""Scoring, following, selecting, removing, copying and surveying."""

import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from rig import Processes, command, is_running, read_line, stored_steps, succeed, wait_until

import ckpt


@pytest.fixture
def reader(root: Path) -> ckpt.Reader:
    """Its root has steps 10, 20 and 30, and the loss is lowest at 20."""
    with ckpt.Saver(root) as saver:
        for step in (10, 20, 30):
            state = {"model": {"w": np.full(3, step), "b": np.full(1, step)}, "moments": np.zeros(3)}
            saver.save(state, step=step, metrics={"loss": abs(step - 21)}, background=True)
    return ckpt.Reader(root)


@pytest.mark.parametrize(("selector", "step"), [("latest", 30), ("step=10", 10), ("best=loss:min", 20)])
def test_selectors_work_wherever_a_number_does(
    reader: ckpt.Reader, root: Path, tmp_path: Path, selector: str, step: int
) -> None:
    with ckpt.Saver(root) as saver:
        found = [saver.load({}, number=selector)]
    found += [
        reader.load({}, number=selector),
        reader.restore_to(tmp_path / "read", number=selector),
        reader.export(tmp_path / "exported", number=selector),
        reader.annotate(selector, labels={"seen": "yes"}),
        ckpt.Store(root).restore_to(tmp_path / "restored", number=selector),
        ckpt.rollback(root, selector, dry_run=True),
        *ckpt.remove(root, selector, dry_run=True),
        *ckpt.copy(root, tmp_path / "copy", number=selector),
    ]
    assert [checkpoint.step for checkpoint in found] == [step] * 9
    assert [c.step for c in reader.watch(after=selector, timeout=0)] == [*range(step + 10, 40, 10)]


def test_a_selector_that_finds_nothing_is_no_first_run(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        for selector in ("latest", "step=1", "best=loss:min"):
            with pytest.raises(ckpt.NoCheckpointError):
                saver.load({}, number=selector)
        for selector in ("", "best=loss", "newest"):
            with pytest.raises(ckpt.UsageError):
                saver.load({}, number=selector)


def test_keep_best_goes_by_scores_that_come_later(root: Path) -> None:
    reader = ckpt.Reader(root)
    with ckpt.Saver(root, keep=ckpt.Keep(best=1, best_by="score:max", unscored=3)) as saver:
        for step in (1, 2, 3):
            saver.save({}, step=step, metrics={"loss": 1})
        reader.annotate(2, metrics={"score": np.float32(0.25)})
        scored = reader.annotate(1, metrics={"score": 0.5}, labels={"by": "a=b"})
        assert (scored.metrics, scored.labels) == ({"loss": 1, "score": 0.5}, {"by": "a=b"})
        saver.save({}, step=4)
        assert stored_steps(root) == [1, 3, 4]
        for step in (5, 6):
            saver.save({}, step=step)
    assert stored_steps(root) == [1, 4, 5, 6]
    with pytest.raises(ckpt.NoCheckpointError):
        reader.annotate(2, metrics={"score": 1})


def test_a_store_spares_unscored_checkpoints_too(root: Path, tmp_path: Path) -> None:
    store = ckpt.Store(root, keep=ckpt.Keep(best=1, best_by="score:max", unscored=2), scratch=tmp_path)
    for step in range(1, 5):
        with store.save(step=step, metrics={"score": 1} if step == 1 else None) as directory:
            (directory / "model").touch()
    assert stored_steps(root) == [1, 3, 4]


def test_watch_yields_each_checkpoint_once(root: Path) -> None:
    reader = ckpt.Reader(root)
    assert not list(reader.watch(after="latest", timeout=0))
    watching = reader.watch(interval=0.01)
    with ckpt.Saver(root) as saver:
        saver.save({}, step=1)
        assert next(watching).step == 1
        saver.save({}, step=2)
        saver.rollback({}, 1)
        later = threading.Timer(0.1, lambda: saver.save({}, step=3))
        later.start()
        assert next(watching).step == 3
        later.join()
    watching.close()
    assert [c.step for c in reader.watch(timeout=0.01)] == [1, 3]
    for arguments in ({"after": -1}, {"interval": 0}, {"timeout": -1}):
        with pytest.raises(ckpt.UsageError):
            reader.watch(**arguments)


def test_a_watch_ends_with_its_process(reader: ckpt.Reader, processes: Processes) -> None:
    evaluator = processes.start(
        """
        for checkpoint in ckpt.Reader(ROOT).watch(after=2, interval=3600):
            print(next(iter(ckpt._engine.connection._connections)).agent.pid)
        """
    )
    agent = int(read_line(evaluator))
    evaluator.kill()
    wait_until(lambda: not is_running(agent), 50)  # a trainer's agent would go on for a minute


def test_ranks_select_the_same_checkpoint_behind_their_caches(processes: Processes) -> None:
    script = """
        with ckpt.Saver(ROOT, cache_dir=f"cache{RANK}") as saver:
            for step in (1, 2, 3):
                saver.save({"own": (RANK, step)}, step=step, metrics={"gain": step}, background=True)
            state = {"own": None}
            assert saver.load(state, number="best=gain:max").step == 3 and state["own"] == (RANK, 3)
    """
    succeed(*processes.start_ranks(2, script))


def test_include_restores_only_the_matching_files(root: Path, tmp_path: Path) -> None:
    store = ckpt.Store(root, scratch=tmp_path)
    with store.save(step=1) as directory:
        for name in ("model.safetensors", "config.json", "optimizer.pt"):
            (directory / name).write_text(name)
    next(root.rglob("optimizer.pt")).write_text("damaged, and never read")

    found = ckpt.Reader(root).restore_to(tmp_path / "two", include=["*.safetensors", "*.json"])
    assert sorted(file.name for file in found.directory.iterdir()) == ["config.json", "model.safetensors"]
    found = store.restore_to(tmp_path / "one", include="*.json")
    assert [file.name for file in found.directory.iterdir()] == ["config.json"]
    with pytest.raises(ckpt.Error, match="bin"):
        store.restore_to(tmp_path / "none", include="*.bin")


def test_export_selects_by_name(reader: ckpt.Reader, tmp_path: Path) -> None:
    file = tmp_path / "w.safetensors"
    exported = reader.export(file, number=1, match="model.*", exclude=["*.b"])
    assert (exported.tensors, exported.bytes) == (("model.w",), file.stat().st_size)
    with pytest.raises(ckpt.Error, match="already exists"):
        reader.export(file)
    reader.export(file, match="model.b", force=True)
    assert {name: array.tolist() for name, array in safetensors.numpy.load_file(file).items()} == {
        "model.b": [30]
    }


def test_remove_deletes_all_or_none(reader: ckpt.Reader, root: Path) -> None:
    command("pin", root, 2)
    with pytest.raises(ckpt.Error, match="pinned"):
        ckpt.remove(root, 1, 2)
    assert stored_steps(root) == [10, 20, 30]
    assert [checkpoint.step for checkpoint in ckpt.remove(root, 1, 3)] == [10, 30]
    assert stored_steps(root) == [20]


def test_a_fork_knows_its_origin_and_is_not_buried(reader: ckpt.Reader, root: Path, tmp_path: Path) -> None:
    fork = tmp_path / "fork"
    ckpt.copy(root, fork, number=2)
    assert [c.origin for c in ckpt.Reader(fork).list()] == [ckpt.Origin(str(root), 2)]
    assert reader.list()[0].origin is None
    with ckpt.Saver(fork) as saver:
        saver.save({}, step=99)
    with pytest.raises(ckpt.Error, match="would bury"):
        ckpt.copy(root, fork)


def test_status_lists_the_runs_below_a_path(reader: ckpt.Reader, root: Path, tmp_path: Path) -> None:
    ckpt.Saver(tmp_path / "started").close()
    run, started = ckpt.status(tmp_path, max_age=timedelta(hours=1))
    checkpoints = reader.list()
    assert (run.root, run.step, run.time, run.metrics) == (str(root), 30, checkpoints[-1].time, {"loss": 9})
    assert (run.checkpoints, run.stored_bytes) == (3, sum(c.stored_bytes for c in checkpoints))
    assert (run.stale, run.problem) == (False, None)
    assert (started.step, started.time, started.stale) == (None, None, True)
    assert all(timed.save_seconds >= timed.stall_seconds > 0 for timed in checkpoints)
    assert run.stall_seconds == max(timed.stall_seconds for timed in checkpoints) and run.save_seconds > 0
    (tmp_path / "empty").mkdir()
    assert ckpt.status(tmp_path / "empty") == []
