"""Tests against the real binary, which CKPT_BIN or PATH must provide."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import unittest
from datetime import datetime, timedelta, timezone
from pathlib import Path
from unittest import mock

import ckpt

BINARY = os.environ.get("CKPT_BIN", "ckpt")


class StoreTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        self.store = ckpt.Store("-odd root")

    def save(self, step: int, store: ckpt.Store | None = None, background: bool = False) -> None:
        with (store or self.store).save(step=step, background=background) as directory:
            (directory / "model").write_text(str(step))

    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.store.list()]

    def scratch(self) -> list[Path]:
        return list(Path().glob(".ckpt-scratch-*"))

    def start(self, script: str, *wrapper: str, **env: str) -> subprocess.Popen[bytes]:
        source = f"import ckpt, os, signal\nROOT = {self.store.root!r}\n{textwrap.dedent(script)}"
        return subprocess.Popen(
            [*wrapper, sys.executable, "-c", source], env=os.environ | env, start_new_session=True
        )

    def run_ranks(self, script: str, launch: str, size: int = 2, *wrapper: str) -> None:
        ranks = [
            self.start(script, *wrapper, CKPT_RANK=str(rank), CKPT_WORLD_SIZE=str(size), CKPT_LAUNCH=launch)
            for rank in range(size)
        ]
        self.assertEqual([rank.wait() for rank in ranks], [0] * size)

    def test_empty_store(self) -> None:
        self.assertEqual(self.steps(), [])
        with self.store.restore() as found:
            self.assertIsNone(found)
        with self.assertRaises(ckpt.NoCheckpointError):
            self.store.restore_to("out")
        with self.assertRaises(ckpt.NoCheckpointError), self.store.restore(number=3):
            pass

    def test_round_trip(self) -> None:
        metrics = {"val/loss": 0.1, "up": math.inf, "down": -math.inf}
        labels = {"note": '--a, "b"=c; $(d) é\n '}
        with self.store.save(step=5, epoch=2, metrics=metrics | {"nan": math.nan}, labels=labels) as out:
            (out / "a b").mkdir()
            (out / "a b/model").write_bytes(b"\0\xff")
        with self.store.restore() as found:
            self.assertEqual((found.directory / "a b/model").read_bytes(), b"\0\xff")
        self.assertEqual((found.step, found.epoch, found.bytes, found.labels), (5, 2, 2, labels))
        self.assertTrue(math.isnan(found.metrics.pop("nan")))
        self.assertEqual(found.metrics, metrics)
        self.assertEqual(found.uuid, self.store.wait().uuid)
        self.assertLess(abs(datetime.now(timezone.utc) - found.time), timedelta(minutes=30))
        self.assertEqual(self.scratch(), [])

    def test_exception_commits_nothing(self) -> None:
        with self.assertRaises(ZeroDivisionError), self.store.save(step=1) as directory:
            (directory / "model").write_text("half")
            raise ZeroDivisionError
        self.assertEqual((self.steps(), self.scratch()), ([], []))

    def test_background_saves_commit_in_order(self) -> None:
        keep = ckpt.Keep(last=2, every=3, within=timedelta(microseconds=1))
        with ckpt.Store(self.store.root, keep=keep, compress=True) as store:
            for step in range(1, 7):
                self.save(step, store, background=True)
        self.assertEqual(self.steps(), [3, 5, 6])

    def test_failed_commit_is_raised_and_keeps_its_files(self) -> None:
        Path(self.store.root).touch()
        with self.assertLogs("ckpt", "ERROR"), self.assertRaises(ckpt.Error):
            self.save(1, background=True)
            self.save(2)
        with self.assertRaises(ckpt.Error) as caught, self.store.restore():
            self.fail("a broken store looked empty")
        self.assertEqual(caught.exception.exit_code, 1)
        self.assertEqual([(folder / "files/model").read_text() for folder in self.scratch()], ["1"])

    def test_damage(self) -> None:
        self.save(1)
        self.save(2)
        older, newer = sorted(Path(self.store.root).glob("ckpt-*/*/model"))
        newer.write_text("x")
        with self.assertLogs("ckpt", "WARNING"):
            self.assertEqual(self.store.restore_to("out").step, 1)
        older.write_text("x")
        with self.assertRaises(ckpt.CorruptError), self.store.restore():
            pass

    def test_bad_arguments(self) -> None:
        with self.assertRaisesRegex(ckpt.Error, "CKPT_BIN"):
            ckpt.Store("root", binary="./missing")
        with self.assertRaises(ckpt.UsageError), self.store.save(step=-1):
            pass
        two_nodes = mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
        with two_nodes, self.assertRaisesRegex(ckpt.UsageError, "CKPT_LAUNCH.*from_torch"):
            ckpt.Store("root")

    def test_killed_writer_is_swept_and_live_one_is_not(self) -> None:
        script = "with ckpt.Store(ROOT).save(step=9): os.kill(os.getpid(), signal.SIGKILL)"
        with self.store.save(step=1) as live:
            (live / "model").touch()
            self.assertEqual(self.start(script).wait(), -signal.SIGKILL)
            self.assertEqual(len(self.scratch()), 2)
        self.save(2)
        self.assertEqual((self.steps(), self.scratch()), ([1, 2], []))

    def test_signal_to_the_group_spares_the_commit(self) -> None:
        # The wrapper signals the trainer's group, as a launcher would, in mid-commit.
        wrapper = Path("wrapper").absolute()
        wrapper.write_text(f'#!/bin/sh\nkill -TERM "-$PPID"\nexec "{BINARY}" "$@"\n')
        wrapper.chmod(0o700)
        script = """
            signal.signal(signal.SIGTERM, lambda *_: None)
            with ckpt.Store(ROOT, ranks=ckpt.Ranks()).save(step=1) as out: (out / "model").touch()
        """
        self.assertEqual(self.start(script, CKPT_BIN=str(wrapper)).wait(), 0)
        self.assertEqual(self.steps(), [1])

    SHARDED = """
        for step in (1, 2):
            store = ckpt.Store(ROOT)
            name = f"shard{store.ranks.rank}"
            with store.restore() as found:
                assert found is None or os.listdir(found.directory) == [name]
            with store.save(step=step) as out:
                (out / name).touch()
    """
    MERGED = """
        with ckpt.Store(ROOT).restore(merge=True) as found:
            assert (found.step, sorted(os.listdir(found.directory))) == (2, ["shard0", "shard1"])
    """

    def test_ranks(self) -> None:
        self.run_ranks(self.SHARDED, "a")
        self.assertEqual(self.steps(), [1, 2])
        self.run_ranks(self.MERGED, "b", 3)
        self.run_ranks(self.MERGED, "c", 1)

    def test_missing_rank_is_named(self) -> None:
        store = ckpt.Store("root", ranks=ckpt.Ranks(0, 2, "a"), timeout=0.3)
        with self.assertRaisesRegex(ckpt.Error, r"ranks? 1"), self.assertLogs("ckpt"):
            self.save(1, store)

    def test_ranks_under_ckpt_run(self) -> None:
        self.run_ranks(self.SHARDED, "a", 2, BINARY, "run", self.store.root, "--")
        self.run_ranks(self.MERGED, "b", 2, BINARY, "run", self.store.root, "--merge", "--")

    def test_restarts_under_ckpt_run(self) -> None:
        script = """
            store = ckpt.Store()
            with store.restore() as found:
                step = int((found.directory / "model").read_text()) if found else 0
            if found:
                assert (store.restore_to(f"copy{step}").directory / "model").read_text() == str(step)
            with store.save(step=step + 1) as out:
                (out / "model").write_text(str(step + 1))
            os._exit(step < 2)
        """
        run = (BINARY, "run", self.store.root, "--max-restarts=2", "--backoff=1ms", "--")
        self.assertEqual(self.start(script, *run).wait(), 0)
        self.assertEqual(self.steps(), [1, 2, 3])

    def test_fenced_under_ckpt_run(self) -> None:
        script = """
            import subprocess
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.run([os.environ["CKPT_BIN"], "run", ROOT, "--", "true"], check=True)
            try:
                with ckpt.Store(ROOT + "/").save(step=1) as out: (out / "model").touch()
            except ckpt.FencedError:
                os.mkdir("fenced")
        """
        self.assertEqual(self.start(script, BINARY, "run", self.store.root, "--").wait(), 5)
        self.assertTrue(Path("fenced").exists())
