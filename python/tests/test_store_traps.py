"""What once surprised the users of Store."""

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
