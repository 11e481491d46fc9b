"""A stop signal always gets the last step saved, and disturbs nothing else."""

import multiprocessing
import signal
import time

import pytest
from rig import outage, read_line, stored_steps, succeed

import ckpt
from ckpt._engine.stop_signals import launchers_grace


def stop_at(root, number, before_end=lambda: None, **options):
    with ckpt.Saver(root) as saver:
        for step in saver.steps({}, 9, **options):
            if step == 3:
                signal.raise_signal(number)
                before_end()


def test_sigusr1_stops_unless_the_trainer_handles_it(tmp_path):
    with pytest.raises(ckpt.Stopped):
        stop_at(tmp_path / "stopped", signal.SIGUSR1)
    heard = []
    assert signal.signal(signal.SIGUSR1, lambda *_: heard.append(1)) == signal.SIG_DFL
    try:
        stop_at(tmp_path / "handled", signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert (stored_steps(tmp_path / "stopped"), stored_steps(tmp_path / "handled"), heard) == ([4], [9], [1])


def test_a_signal_in_the_last_step_is_not_swallowed(root):
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.Stopped):
        for _ in saver.steps({}, 1):
            signal.raise_signal(signal.SIGTERM)
    assert stored_steps(root) == [1]


def test_a_step_that_outlasts_the_grace_period_is_saved(root):
    with pytest.raises(ckpt.Stopped):
        stop_at(root, signal.SIGTERM, lambda: time.sleep(0.05), grace=0.001)
    assert stored_steps(root) == [4]


def test_the_last_save_reaches_the_cache_while_the_store_is_down(root, tmp_path):
    state = {"done": 0}
    with ckpt.Saver(root, cache_dir=tmp_path / "cache") as saver:
        saver.save(state, step=0)
    saver = ckpt.Saver(root, cache_dir=tmp_path / "cache")
    steps = saver.steps(state, 9, every=1, grace=0.01)
    with outage(root), pytest.raises(ckpt.Error), saver:
        for step in steps:
            state["done"] += 1
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
    with ckpt.Saver(root, cache_dir=tmp_path / "cache") as saver:
        assert saver.load(state).step == state["done"] == 4


def test_the_grace_period_ends_a_periodic_save_that_waits_for_a_dead_rank(processes):
    waiting, silent = processes.start_ranks(
        2,
        """
        try:
            with ckpt.Saver(ROOT) as saver:
                for step in saver.steps({}, 9, every=1, background=False, grace=0.1, max_failed_saves=0):
                    print("stepping")
                    if RANK == 1:
                        time.sleep(600)
        except ckpt.Error as error:
            print(error)
        """,
    )
    read_line(waiting), read_line(silent)
    waiting.terminate()
    assert "grace period" in read_line(waiting)
    succeed(waiting)


@pytest.mark.parametrize(
    ("number", "variables", "grace"),
    [
        (signal.SIGTERM, {}, 25),
        (signal.SIGTERM, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}, 115),
        (signal.SIGTERM, {"CKPT_GRACE": "300", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}, 295),
        (signal.SIGTERM, {"SLURM_JOB_END_TIME": "1600", "CKPT_GRACE": "soon"}, 25),
        (signal.SIGUSR1, {"SLURM_JOB_END_TIME": "1600"}, 595),
    ],
)
def test_the_grace_period_follows_the_launcher(monkeypatch, number, variables, grace):
    monkeypatch.setattr(time, "time", lambda: 1000)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launchers_grace(number) == grace


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_other_children_can_be_terminated(root, method):
    with ckpt.Saver(root) as saver:
        for _ in saver.steps({}, 20 if method == "fork" else 1):
            child = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM


def test_workers_that_began_before_the_saver_outlive_a_signal_to_all(processes, tmp_path):
    trainer = processes.start(
        """
        import subprocess, torch

        def decode(batch):  # what a worker starts can still be terminated
            if batch == [0]:
                with subprocess.Popen(["sleep", "600"]) as tool:
                    tool.terminate()
            return batch

        options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": decode}
        batches = iter(torch.utils.data.DataLoader(range(999), **options))
        next(batches)
        with ckpt.Saver(ROOT) as saver:
            for step in saver.steps({}, 9):
                os.killpg(0, signal.SIGTERM)
                for _ in range(50):
                    next(batches)
        """
    )
    assert (trainer.wait(), stored_steps(tmp_path / "root")) == (75, [1])


def test_ctrl_c_at_any_moment_leaves_the_saver_usable(processes):
    trainer = processes.start(
        """
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        state = {"blob": bytes(1 << 20), "step": 0}
        with ckpt.Saver(ROOT, keep=ckpt.Keep(last=1)) as saver:
            began = time.monotonic()
            saver.save(state, step=0)
            whole = time.monotonic() - began
            for step in range(1, 40):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0005, whole))
                    saver.save(state, step=step) if step % 2 else saver.load(state)
                    time.sleep(60)
                except KeyboardInterrupt:
                    saver.save(state | {"step": step}, step=step)
                assert saver.load(state).step == state["step"] == step
        """
    )
    succeed(trainer)


def test_a_failed_allocation_leaves_the_saver_usable(processes):
    trainer = processes.start(
        """
        import numpy, resource
        large = numpy.zeros(100 << 20, "u1")
        with ckpt.Saver(ROOT) as saver:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), resource.RLIM_INFINITY))
            try:
                saver.save({"w": large}, step=1)
            except ckpt.Error as error:
                print(error)
            saver.save({"w": numpy.ones(2)}, step=2)
            assert saver.load({"w": numpy.zeros(2)}).step == 2
        """
    )
    assert "cannot map" in read_line(trainer)
    succeed(trainer)


@pytest.mark.long
@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_rank_that_fails_does_not_wait_for_a_lost_node(processes, cache) -> None:
    survivor, _ = processes.start_ranks(
        2,
        f"""
        ckpt._saver._PATIENCE_AFTER_FAILURE = 0.1
        with ckpt.Saver(ROOT, cache_dir={cache!r}) as saver:
            if RANK == 1:
                input()  # it says nothing more, as if its machine had gone
            saver.save({{"x": 1}}, step=1, background=True)
            raise ConnectionError
        """,
    )
    assert survivor.wait(120) == 1
