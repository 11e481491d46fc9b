"""What once surprised the users of Store."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import rig

import ckpt


def commit(store: ckpt.Store, step: int, **metrics: float) -> None:
    with store.save(step=step, metrics=metrics) as folder:
        (folder / "model").write_text(str(step))


def test_ranks_that_restore_fence_nobody_and_agree(root: Path, processes: rig.Processes) -> None:
    save = """
        for step in (1, 2):
            with ckpt.Store(ROOT).save(step=step) as folder:
                (folder / "shard").write_text(str(step))
    """
    rig.succeed(*processes.start_ranks(2, save))
    next(root.glob("ckpt-00000002/**/rank-00001/**/shard")).write_text("x")
    restore = """
        with ckpt.Store(ROOT).restore() as found:
            assert (found.directory / "shard").read_text() == "1"
    """
    with ckpt.Saver(root) as trainer:
        launches = set(root.glob(".ckpt/launches/*"))
        rig.succeed(*processes.start_ranks(2, restore))
        assert set(root.glob(".ckpt/launches/*")) == launches
        trainer.save({}, step=3)


def test_list_shows_pins_and_problems(tmp_path: Path, root: Path) -> None:
    store = ckpt.Store(root, scratch=tmp_path)
    commit(store, 1)
    commit(store, 2)
    rig.command("pin", root, 1)
    (root / "ckpt-00000002/manifest.json").write_text("{")
    assert [(c.pinned, bool(c.problem)) for c in store.list()] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    "rules", [{"best": 1}, {"last": 0}, {"best": 1, "best_by": "loss"}, {"within": timedelta(0)}], ids=str
)
def test_bad_keep_rules_fail_at_once(root: Path, rules: dict[str, object]) -> None:
    with pytest.raises(ckpt.UsageError):
        ckpt.Store(root, keep=ckpt.Keep(**rules))


def test_unknown_metric_is_warned_of(tmp_path: Path, root: Path, caplog: pytest.LogCaptureFixture) -> None:
    store = ckpt.Store(root, keep=ckpt.Keep(best=1, best_by="val_loss:min"), scratch=tmp_path)
    commit(store, 1, loss=1)
    assert "val_loss" in caplog.text
    caplog.clear()
    commit(store, 2, val_loss=1)
    commit(store, 3)
    assert not caplog.text


def test_a_store_stays_the_writer(tmp_path: Path, root: Path) -> None:
    older, newer = ckpt.Store(root, scratch=tmp_path), ckpt.Store(root, scratch=tmp_path)
    commit(older, 1)
    newer.restore_to(tmp_path / "restored")
    commit(older, 2)
    commit(newer, 10)
    for step in (3, 4):
        with pytest.raises(ckpt.FencedError):
            commit(older, step)
    commit(newer, 11)
    assert rig.stored_steps(root) == [1, 2, 10, 11]


def test_ranks_stay_in_step_when_one_raises(root: Path, processes: rig.Processes) -> None:
    script = """
        store, saved = ckpt.Store(ROOT), []
        for step in range(1, 6):
            try:
                with store.save(step=step) as folder:
                    (folder / "shard").write_text(str(1 / (step - 2 - 2 * RANK)))
                saved.append(step)
            except (ZeroDivisionError, ckpt.Error):
                pass
        assert saved == [1, 3, 5], saved
    """
    rig.succeed(*processes.start_ranks(2, script))


def test_no_sweep_takes_the_files_of_a_dead_trainers_commit(
    tmp_path: Path, root: Path, processes: rig.Processes
) -> None:
    script = """
        store = ckpt.Store(ROOT)
        with store.save(step=1) as folder:
            (folder / "model").touch()
        host, send = store._session.host, store._session.host.send
        host.agent.send_signal(signal.SIGSTOP)
        print(host.agent.pid)
        host.send = lambda *args, **fields: (send(*args, **fields), os.kill(os.getpid(), signal.SIGKILL))
        with store.save(step=2) as folder:
            (folder / "model").write_text("2")
    """
    trainer = processes.start(script)
    agent = int(rig.read_line(trainer))
    try:
        trainer.wait()
        with ckpt.Store(root, scratch=tmp_path).restore():
            pass
    finally:
        os.kill(agent, signal.SIGCONT)
    rig.wait_until(lambda: not rig.is_running(agent))
    assert (ckpt.Reader(root).restore_to(tmp_path / "out").directory / "model").read_text() == "2"


def test_names_need_not_be_text(tmp_path: Path) -> None:
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    commit(ckpt.Store(folder / "root", scratch=folder), 1)
    assert list(tmp_path.iterdir()) == [folder] and rig.stored_steps(folder / "root") == [1]


def test_best_by_may_have_spaces(root: Path) -> None:
    with ckpt.Saver(root, keep=ckpt.Keep(best=1, best_by="loss : MIN")) as saver:
        for step, loss in enumerate([3, 1, 2, 4]):
            saver.save({}, step=step, metrics={"loss": loss})
    assert rig.stored_steps(root) == [1, 3]
