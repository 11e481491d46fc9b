"""Saves to memory. Ranks are in distributed_ranks.py, and hosts in host_kills.py."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import BINARY, command, outage, read_line, stored_steps, wait_until
from runs import assert_same, mlp, train

import ckpt
from ckpt._arrays.memory import Memory
from ckpt._engine import memory_saves
from ckpt._state import overlap


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "memory"


@pytest.fixture
def no_skips(monkeypatch):
    """A busy machine would skip saves."""
    ask = memory_saves.ask
    monkeypatch.setattr(memory_saves, "ask", lambda host, **options: ask(host, **options | {"wait": True}))


def slots(memory):
    return list(memory.glob("*/*/*.slot.*"))


def run(root, memory, *, crash_at=None, before=lambda steps, model: None, total=12, **options):
    """Returns where it resumed, and the weights."""
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with contextlib.suppress(ZeroDivisionError), ckpt.Saver(root, memory_dir=memory) as saver:
        state = {"model": model, "optimizer": optimizer}
        steps = saver.steps(state, total, **{"every": 5, "memory_every": 1} | options)
        resumed = steps.resumed and (steps.resumed.step, steps.resumed.source)
        for step in steps:
            if step == crash_at:
                raise ZeroDivisionError
            before(steps, model)
            train(model, optimizer)
    return resumed, model.state_dict()


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True, "in_place": True}], ids=str)
def test_a_crash_costs_no_finished_step(tmp_path, root, memory, no_skips, monkeypatch, options):
    monkeypatch.setattr(overlap, "_SMALLEST", 16)
    want = run(tmp_path / "unbroken", memory, **options)[1]
    resumes = [run(root, memory, crash_at=step, **options)[0] for step in (1, 5, 9)]
    assert len(slots(memory)) == 2
    resumed, got = run(root, memory, **options)
    assert [*resumes, resumed] == [None, (1, "memory"), (5, "store"), (9, "memory")]
    assert_same(got, want)
    assert stored_steps(root) == [1, 5, 9, 10, 12], "a restart makes its step durable"
    assert slots(memory) == []


def test_a_run_that_is_over_in_memory_is_still_stored(root, memory, no_skips):
    run(root, memory, crash_at=7)
    assert run(root, memory, total=7)[0] == (7, "memory")
    assert stored_steps(root) == [5, 7]


def test_a_loop_that_has_finished_leaves_nothing_newer_in_memory(root, memory, no_skips):
    with contextlib.suppress(ZeroDivisionError), ckpt.Saver(root, memory_dir=memory) as saver:
        list(saver.steps({"w": np.zeros(3)}, 3, memory_every=1))
        raise ZeroDivisionError
    assert slots(memory) == []


def test_a_saver_that_only_loads_leaves_a_killed_jobs_steps(root, memory, no_skips):
    run(root, memory, crash_at=7)
    with ckpt.Saver(root, memory_dir=memory) as saver:
        assert saver.load({"model": mlp()}).step == 7
    assert run(root, memory)[0] == (7, "memory")


def test_a_close_at_exit_after_a_crash_leaves_the_saves_to_memory(root, memory):
    script = f"""
import atexit, ckpt
saver = ckpt.Saver({str(root)!r}, memory_dir={str(memory)!r})
atexit.register(saver.close)
saver.save_to_memory({{"count": 1}}, step=1)
1 / 0
"""
    assert subprocess.run([sys.executable, "-c", script], check=False, timeout=120).returncode == 1
    assert len(slots(memory)) == 1


def test_a_state_that_does_not_fit_is_told_of_the_save_to_memory(root, memory, no_skips):
    run(root, memory, crash_at=2)
    with (
        pytest.raises(ckpt.IncompatibleError, match="free-memory"),
        ckpt.Saver(root, memory_dir=memory) as saver,
    ):
        saver.load({"model": torch.nn.Linear(1, 1)})


def test_a_copy_that_the_trainer_has_spoiled_is_no_save(root, memory, no_skips, monkeypatch):
    monkeypatch.setattr(overlap, "_SMALLEST", 16)
    is_spoiled, write = threading.Event(), Memory.write

    def spoil(steps, model):
        def late_write(*args):
            assert steps.step < 8 or is_spoiled.wait(60)
            write(*args)

        monkeypatch.setattr(Memory, "write", late_write)
        if steps.step == 8:
            with torch.no_grad():
                model[0].weight.add_(1)
            is_spoiled.set()
            raise ZeroDivisionError

    run(root, memory, before=spoil, overlap=True)
    assert run(root, memory, crash_at=7)[0] == (7, "memory")


def test_a_poisoned_step_leads_back_to_the_last_healthy_checkpoint(root, memory, no_skips):
    def poison(steps, model):
        if steps.step == 11:
            model[0].weight.data[0, 0] = float("nan")

    with pytest.raises(ckpt.DivergedError, match="last healthy step is 10"):
        run(root, memory, before=poison, every=10, total=100)
    assert stored_steps(root)[-1] < 20, "it has not waited for the next periodic save"
    assert run(root, memory, crash_at=10)[0] == (10, "store")


def test_the_last_save_goes_to_memory_while_the_store_is_down(root, memory):
    with contextlib.ExitStack() as stack:

        def preempt(steps, _):
            if steps.step == 7:
                stack.enter_context(outage(root))
                signal.raise_signal(signal.SIGTERM)

        with pytest.raises(ckpt.Error):
            run(root, memory, before=preempt, memory_every=1000)
    assert run(root, memory, crash_at=8)[0] == (8, "memory")


def test_saves_to_memory_go_on_while_a_checkpoint_is_being_written(processes, tmp_path):
    """Rank 1 never comes, so rank 0's checkpoint keeps its copy of the state."""
    ranks = processes.start_ranks(
        2,
        """
        import numpy as np
        saver = ckpt.Saver(ROOT, memory_dir="memory")
        if RANK == 0:
            state = {"w": np.zeros(1000)}
            saver.save(state, step=1, background=True)
            print(saver.save_to_memory(state, step=2), saver.save_to_memory(state, step=3))
        input()
        """,
    )
    assert read_line(ranks[0]) == "True True"


def test_a_save_that_would_wait_is_skipped_and_counted(root, memory):
    state, events = {"w": np.zeros(4 << 20)}, []
    with ckpt.Saver(root, memory_dir=memory, events=events.append) as saver:
        begun = [saver.save_to_memory(state, step=0, background=True)]
        while all(begun):
            begun.append(saver.save_to_memory(state, step=len(begun), background=True))
        saver.wait()
        assert saver.memory_saves() == ckpt.MemorySaves(len(begun) - 1, 1, 0, len(begun) - 2)
    assert sorted(event.kind for event in events) == ["memory"] * (len(begun) - 1) + ["skip"]
    assert slots(memory) == [], "a clean end frees them"


KILLED = """
    import numpy as np
    state = {"w": np.zeros(1000)}
    with ckpt.Saver(ROOT, memory_dir="memory") as saver:
        steps = saver.steps(state, 9, every=100, memory_every=1, background=False)
        print(steps.step, state["w"][0], flush=True)
        for step in steps:
            if step == 4 and not steps.resumed:
                os.kill(os.getpid(), signal.SIGKILL)
            state["w"] += 1
"""


def test_a_killed_trainer_goes_on_under_ckpt_run(processes):
    process = processes.start(KILLED, below=[BINARY, "run", "root", "--max-restarts=1", "--"])
    assert [read_line(process), read_line(process)] == ["0 0.0", "4 4.0"]
    assert process.wait() == 0


def test_the_command_frees_what_a_killed_trainer_has_left(processes, memory):
    assert processes.start(KILLED).wait() == -signal.SIGKILL
    wait_until(lambda: json.loads(command("free-memory", memory, "--dry-run", "--json")))
    assert len(slots(memory)) == 2
    assert command("free-memory", memory).startswith("freed ")
    assert slots(memory) == []


@pytest.mark.long
def with_dev_shm(size):
    return ["unshare", "-m", "sh", "-ec", f'mount -t tmpfs -o size={size} none /dev/shm; exec "$@"', "sh"]


def test_a_small_dev_shm_is_an_error_at_the_first_step(processes):
    script = """
        import numpy as np
        try:
            with ckpt.Saver(ROOT, memory_dir="/dev/shm/ckpt") as saver:
                for step in saver.steps({"w": np.zeros(5 << 20)}, 10**6, memory_every=1000):
                    pass
        except ckpt.Error as error:
            print(step, error)
    """
    line = read_line(processes.start(script, below=with_dev_shm("64m")))  # as in Docker
    assert line.startswith("0 too little room") and "has 64 MiB" in line and "--shm-size" in line


def test_a_full_dev_shm_neither_stays_full_nor_keeps_a_restart_from_its_step(processes):
    script = """
        import contextlib, shutil
        import numpy as np
        def save(step, size):
            with contextlib.suppress(ckpt.Error):
                saver.save_to_memory({"w": np.zeros(size, "u1")}, step=step)
            print(shutil.disk_usage("/dev/shm").free >> 20, end=" ")
        def fill(size):
            with contextlib.suppress(OSError), open("/dev/shm/other", "ab") as file:
                file.write(bytes(size))
        with contextlib.suppress(ZeroDivisionError), ckpt.Saver(ROOT, memory_dir="/dev/shm/ckpt") as saver:
            save(1, 2 << 20)
            save(2, 5 << 20)  # one such would fit, and not two
            fill(5 << 20)
            save(3, 2 << 20)
            raise ZeroDivisionError
        fill(8 << 20)
        with ckpt.Saver(ROOT, memory_dir="/dev/shm/ckpt") as saver:
            print(saver.load({"w": np.zeros(2 << 20, "u1")}).step)
    """
    assert read_line(processes.start(script, below=with_dev_shm("8704k"))) == "6 6 1 1"


def test_mistakes_are_refused(root, memory):
    for options in ({"memory_copies": 1}, {"memory_dir": memory, "memory_copies": -1}, {"memory_dir": "~/m"}):
        with pytest.raises(ckpt.UsageError, match=r"memory_|~"):
            ckpt.Saver(root, **options)
    with ckpt.Saver(root) as saver:
        with pytest.raises(ckpt.UsageError, match="memory_dir"):
            saver.steps({}, 1, memory_every=1)
        with pytest.raises(ckpt.UsageError, match="memory_dir"):
            saver.save_to_memory({}, step=1)


@pytest.mark.long
def test_hosts_that_are_killed_wiped_damaged_and_cut_off(tmp_path):
    kills = os.environ.get("CKPT_TEST_KILLS", "21")
    program = [sys.executable, Path(__file__).with_name("host_kills.py"), tmp_path, kills]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    assert done.stdout.endswith(f"{kills} kills left every bit exact\n"), done.stdout + done.stderr


def test_a_memory_dir_alone_saves_every_step(root, memory):
    with ckpt.Saver(root, memory_dir=memory) as saver:
        for step in saver.steps({"x": 0}, 4, background=False):
            assert saver.memory_saves().saved == step
