"""Saving, loading and reading, in one process."""

import hashlib
import logging
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from rig import flip_last_byte, outage, remote_root, stored_steps, wait_until

import ckpt
from ckpt._arrays.blocks import Blocks
from ckpt._arrays.registry import view
from ckpt._arrays.view import Array
from ckpt._engine.load import Candidate, Stored
from ckpt._engine.session import Encoded
from ckpt._engine.status import Status

MIB = 1 << 20


def filled(value: int, size: int = 100) -> dict[str, Any]:
    return {"w": np.full(size, value, np.uint8)}


def loaded_value(source: ckpt.Saver | ckpt.Reader, number: int | None = None, size: int = 100) -> int:
    state = filled(255, size)
    source.load(state, number=number)
    assert state["w"].min() == state["w"].max()
    return int(state["w"][0])


def test_a_first_run_and_a_missing_number(root: Path) -> None:
    assert ckpt.Reader(root).list() == []
    with pytest.raises(ckpt.NoCheckpointError):
        ckpt.Reader(root).load({})
    with ckpt.Saver(root) as saver:
        assert saver.load(filled(0)) is None
        assert saver.wait() is None
        with pytest.raises(ckpt.NoCheckpointError):
            saver.load(filled(0), number=3)
    saver.close()
    with pytest.raises(ckpt.UsageError, match="closed"):
        saver.save({}, step=1)


def test_status_and_retention(root: Path) -> None:
    with ckpt.Saver(root, keep=ckpt.Keep(last=1, best=1, best_by="a:b:max")) as saver:
        for step, score in enumerate([math.nan, 3, 1, -math.inf]):
            saved = saver.save(filled(step), step=step, epoch=2, metrics={"a:b": score}, labels={"k": "é"})
        assert saved and (saved.step, saved.epoch, saved.labels) == (3, 2, {"k": "é"})
        assert saved.metrics == {"a:b": -math.inf}
        assert saved == saver.wait() == saver.load({}) == ckpt.Reader(root).list()[-1]
        assert loaded_value(saver, number=2) == 1
    assert stored_steps(root) == [1, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"keep": ckpt.Keep(best=1)},
        {"keep": ckpt.Keep(last=0)},
        {"keep": ckpt.Keep(best=1, best_by="x")},
        {"timeout": 0},
        {"keep": 3},
        {"keep": ckpt.Keep(within="2h")},
        {"cache_size": "10GB"},
        {"cache_dir": "file:///cache"},
        {"cache_dir": "~/cache"},
    ],
)
def test_bad_options_fence_nobody(root: Path, options: dict[str, Any]) -> None:
    with ckpt.Saver(root) as first:
        with pytest.raises(ckpt.UsageError):
            ckpt.Saver(root, **options)
        first.save({}, step=1)


def test_a_root_with_a_tilde_is_refused(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ckpt.UsageError, match="expanduser"):
        ckpt.Saver("~/runs")
    assert list(tmp_path.iterdir()) == []


def test_compression_reuse_cache_and_progress(root: Path, tmp_path: Path) -> None:
    progress: list[tuple[int, int]] = []
    state = {"w": np.random.default_rng(0).integers(4, size=8 * MIB, dtype=np.uint8)}
    options: dict[str, Any] = {"compress": True, "incremental": True, "cache_dir": tmp_path / "cache"}
    with ckpt.Saver(root, progress=lambda *p: progress.append(p), **options) as saver:
        first, second = saver.save(state, step=1), saver.save(state, step=2)
        assert first and second and second.stored_bytes < first.stored_bytes / 10 < first.bytes / 20
    assert any((tmp_path / "cache").iterdir()) and max(progress)[0] >= 8 * MIB
    loaded = filled(0, 8 * MIB)
    assert ckpt.Reader(root).load(loaded).step == 2
    assert (loaded["w"] == state["w"]).all()


def test_lag_says_what_only_the_cache_holds(root: Path, tmp_path: Path) -> None:
    with ckpt.Saver(root, cache_dir=tmp_path / "cache") as saver:
        assert saver.lag() is None
        saver.save(filled(6), step=6)
        saver.wait()
        with outage(root):
            saver.save(filled(7), step=7)
            with pytest.raises(ckpt.Error):
                saver.wait()
            lag = saver.lag()
            assert lag and (lag.saves, lag.last_step) == (1, 7) and lag.error
        saver.wait()
        assert saver.lag() is None
    assert stored_steps(root) == [6, 7]


def test_a_background_save_is_frozen_and_never_overwritten(root: Path) -> None:
    size = 48 * MIB
    state = filled(0, size)
    with ckpt.Saver(root) as saver:
        for step in range(1, 5):
            state["w"][:] = step
            assert saver.save(state, step=step, background=True) is None
            state["w"][:] = 0
        assert loaded_value(saver, number=1, size=size) == 1  # a load uses the memory too
    assert [loaded_value(ckpt.Reader(root), number, size) for number in range(1, 5)] == [1, 2, 3, 4]


def test_a_growing_state_and_several_threads(root: Path) -> None:
    with ckpt.Saver(root) as saver:

        def save(step: int) -> None:
            saver.save(filled(step, step * MIB), step=step, background=step % 2 == 0)

        threads = [threading.Thread(target=save, args=(step,)) for step in range(1, 9)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    checkpoints = ckpt.Reader(root).list()
    assert sorted(loaded_value(ckpt.Reader(root), c.number, c.step * MIB) for c in checkpoints) == [
        *range(1, 9)
    ]


def test_an_earlier_failure_does_not_stop_a_later_save(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        saver.save(filled(1), step=1)
        for step, background in ((2, True), (4, False)):
            with outage(root):
                saver.save(filled(step), step=step, background=True)
                with saver._session.host.turn():
                    saver._session.host.borrow_memory(0)  # which is free once that save has failed
            with pytest.raises(ckpt.Error, match=f"save checkpoint {step}"):
                saver.save(filled(step + 1), step=step + 1, background=background)
                saver.wait()
            saver.wait()
    assert stored_steps(root) == [1, 3, 5]


def test_close_raises_a_failure_that_nobody_has_seen(root: Path) -> None:
    saver = ckpt.Saver(root)
    saver.save(filled(1), step=1)
    with outage(root), pytest.raises(ckpt.Error, match="save checkpoint 2"), saver:
        saver.save(filled(2), step=2, background=True)
    assert saver._session.host.agent.returncode == 0


def test_a_second_saver_fences_the_first_and_a_reader_nobody(
    root: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with ckpt.Saver(root) as first:
        first.save(filled(1), step=1)
        before = sorted(root.rglob("*"))
        with monkeypatch.context() as launcher:
            for name, value in {"RANK": "1", "WORLD_SIZE": "4", "CKPT_LAUNCH": "x"}.items():
                launcher.setenv(name, value)
            reader = ckpt.Reader(root)
            assert loaded_value(reader) == 1 and len(reader.list()) == 1
            assert (reader.restore_to(root.parent / "out").directory / "values/value.json").exists()
        assert sorted(root.rglob("*")) == before
        first.save(filled(2), step=2)

        with ckpt.Saver(root) as second:
            for _ in range(2):
                with pytest.raises(ckpt.FencedError):
                    first.save(filled(3), step=3)
            second.save(filled(4), step=4)
    assert stored_steps(root) == [1, 2, 4]


def test_damage_falls_back_with_a_warning(root: Path, caplog: pytest.LogCaptureFixture) -> None:
    with ckpt.Saver(root) as saver:
        for step in (1, 2, 3):
            saver.save(filled(step) | {"n": step}, step=step)
        flip_last_byte(root, 3)
        (root / "ckpt-00000002/values/value.json").write_text("{}")
        for source in (ckpt.Reader(root), saver):
            caplog.clear()
            state = filled(0) | {"n": 0}
            with pytest.raises(ckpt.CorruptError):
                source.load(state, number=3)
            assert state["n"] == state["w"].max() == 0
            assert loaded_value(source) == 1
            assert any(r.levelno == logging.WARNING and "damaged" in r.getMessage() for r in caplog.records)
        flip_last_byte(root, 1)
        with pytest.raises(ckpt.CorruptError):
            saver.load(filled(0))


def test_a_part_reads_only_its_own_bytes(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        saver.save({"large": np.ones(32 * MIB, np.uint8), **filled(1)}, step=1)
    read: list[int] = []
    assert loaded_value(ckpt.Reader(root, progress=lambda done, _: read.append(done))) == 1
    assert max(read) < 4 * MIB


def test_ctrl_c_leaves_the_saver_usable(root: Path) -> None:
    def interrupt_the_wait(thread: int) -> None:
        wait_until(lambda: sys._current_frames()[thread].f_code.co_name == "_receive_frame")
        time.sleep(0.2)  # for it to enter the system call
        signal.pthread_kill(thread, signal.SIGINT)

    with ckpt.Saver(root) as saver:
        saver.save(filled(1), step=1)
        saver._session.host.agent.send_signal(signal.SIGSTOP)
        os.waitpid(saver._session.host.agent.pid, os.WUNTRACED)
        threading.Thread(target=interrupt_the_wait, args=(threading.get_ident(),)).start()
        with pytest.raises(KeyboardInterrupt):
            saver.save(filled(2), step=2)
        saver._session.host.agent.send_signal(signal.SIGCONT)
        saver.save(filled(3), step=3)
        assert loaded_value(saver) == 3


def test_the_next_call_raises_if_the_agent_dies(root: Path) -> None:
    saver = ckpt.Saver(root)
    saver.save(filled(1), step=1)
    saver._session.host.agent.kill()
    for call in (lambda: saver.save(filled(2), step=2, background=True), lambda: saver.load({}), saver.close):
        with pytest.raises(ckpt.Error, match="agent has died"):
            call()


def test_another_program_is_no_agent(root: Path) -> None:
    with pytest.raises(ckpt.Error, match="did not answer as a host"):
        ckpt.Saver(root, binary="false", ranks=ckpt.Ranks())


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
def test_nothing_is_left_behind(root: Path) -> None:
    def held() -> tuple[list[str], bool]:
        return os.listdir("/proc/self/fd"), "memfd:ckpt" in Path("/proc/self/maps").read_text()

    before = held()
    for close in (True, False):
        saver = ckpt.Saver(root)
        saver.save(filled(1), step=1, background=True)
        name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
        agent, (presence,) = (
            saver._session.host.agent,
            Path(f"/tmp/ckpt-writers-{os.getuid()}").glob(f"{name}.*"),
        )
        if close:
            saver.close()
        else:
            del saver
        assert loaded_value(ckpt.Reader(root)) == 1
        wait_until(lambda: held() == before, 5)
        assert agent.returncode == 0 and not os.path.exists(presence)


def test_blocks_for_plug_ins(root: Path) -> None:
    whole = np.arange(24.0).reshape(4, 6)

    def block(blocks: Blocks, array: Array, offset: tuple[int, int]) -> None:
        shard = view(array)
        shard.form = shard.form.as_shard(whole.shape, offset)
        blocks.add("w", shard)

    class Corners:
        def __init__(self, candidate: Candidate) -> None:
            assert candidate.catalog() == {"w": Stored("F64", (4, 6))} and candidate.values(0) == [1]
            self.blocks = Blocks()
            block(self.blocks, corners[0], (0, 0))
            block(self.blocks, corners[1], (2, 4))
            self.memory = candidate.read(self.blocks)

        def overwrite(self) -> None: ...

        def undo(self) -> None: ...

        def apply(self) -> None:
            self.blocks.copy_in(self.memory, range(2))

    half, saved, corners = Blocks(), Blocks(), np.zeros((2, 2, 2))
    block(half, whole[:2], (0, 0))
    block(saved, whole, (0, 0))
    with ckpt.Saver(root) as saver:
        with pytest.raises(ckpt.Error, match="do not make a whole"):
            saver._session.save(lambda: Encoded(half, b"[1]"), Status(1), background=False)
        saver._session.save(lambda: Encoded(saved, b"[1]"), Status(1), background=False)
        saver._session.load(Corners, None)
    assert corners.tolist() == [whole[:2, :2].tolist(), whole[2:, 4:].tolist()]


def test_folders_for_plug_ins(root: Path, tmp_path: Path) -> None:
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text("{}")
    with ckpt.Saver(root) as saver:
        assert saver._session.load_folder(tmp_path / "out", None, merge=False) is None
        saver._session.save_folder(tmp_path / "in", Status(3), background=True)
        assert saver._session.load_folder(tmp_path / "out", None, merge=False)
        with pytest.raises(ckpt.IncompatibleError):
            saver.load({"model": None})
    assert (tmp_path / "out/config.json").read_text() == "{}"


@pytest.mark.parametrize("variable", ["CKPT_TEST_S3", "CKPT_TEST_HDFS"])
def test_remote_stores(variable: str) -> None:
    root = remote_root(variable)
    with ckpt.Saver(root) as saver:
        saver.save(filled(1, 40 * MIB), step=1)
        saver.save(filled(2, 40 * MIB), step=2, background=True)
    assert [loaded_value(ckpt.Reader(root), number, 40 * MIB) for number in (1, 2)] == [1, 2]
