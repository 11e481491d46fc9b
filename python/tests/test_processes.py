"""Trainers that are killed, signalled and forked, and ranks that fail alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rig import BINARY, Processes, is_running, read_line, stored_names, stored_steps, succeed, wait_until

import ckpt

# The agent is paused before it can read the save, which the trainer sends without
# waiting for the answer.
HAND_OVER_AND_DIE = """
    import numpy as np
    saver = ckpt.Saver(ROOT)
    host = saver._session.host
    send = host.send

    def send_to_paused_agent(op, *args, **fields):
        if op == "save":
            host.agent.send_signal(signal.SIGSTOP)
            send(op, *args, **fields)
            print(host.agent.pid)
            os.kill(os.getpid(), signal.SIGKILL)
        return send(op, *args, **fields)

    host.send = send_to_paused_agent
    saver.save({"w": np.full(1 << 20, 7)}, step=7, background=BACKGROUND)
"""


def test_a_restart_waits_for_the_save_that_a_dead_trainer_handed_over(
    root: Path, processes: Processes
) -> None:
    trainer = processes.start(HAND_OVER_AND_DIE.replace("BACKGROUND", "True"))
    agent = int(read_line(trainer))
    try:
        trainer.wait()
        restart = processes.start("print(); print(ckpt.Saver(ROOT).load({}).step)")
        read_line(restart)
        with pytest.raises(subprocess.TimeoutExpired):
            restart.wait(1.5)
    finally:
        os.kill(agent, signal.SIGCONT)
    assert read_line(restart) == "7"
    wait_until(lambda: not is_running(agent))
    state = {"w": np.zeros(1 << 20, int)}
    ckpt.Reader(root).load(state)
    assert (state["w"] == 7).all()


def test_a_trainer_that_dies_while_copying_commits_nothing(root: Path, processes: Processes) -> None:
    trainer = processes.start(HAND_OVER_AND_DIE.replace("BACKGROUND", "False"))
    agent = int(read_line(trainer))
    trainer.wait()
    os.kill(agent, signal.SIGCONT)
    wait_until(lambda: not is_running(agent))
    assert stored_steps(root) == []


@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.PyDLL(None).fork()"])
def test_a_forked_worker_keeps_nothing_alive(root: Path, processes: Processes, fork: str) -> None:
    trainer = processes.start(f"""
        import ctypes, numpy as np
        saver = ckpt.Saver(ROOT)
        saver.save({{"w": np.ones(9)}}, step=1, background=True)
        if {fork} == 0:
            print(saver._session.host.agent.pid, os.getpid())
            sys.stdin.read()
            os._exit(0)
        sys.stdin.read()
    """)
    agent, worker = map(int, read_line(trainer).split())
    trainer.kill()
    wait_until(lambda: not is_running(agent))
    assert is_running(worker) and stored_steps(root) == [1]
    if os.path.exists("/proc/self"):
        assert "memfd" not in Path(f"/proc/{worker}/maps").read_text()
        held = [os.readlink(link) for link in Path(f"/proc/{worker}/fd").iterdir()]
        assert fork != "os.fork()" or not any("memfd" in name or "socket" in name for name in held)


def test_a_forked_worker_cannot_reach_the_agent(root: Path, processes: Processes) -> None:
    trainer = processes.start("""
        with ckpt.Saver(ROOT) as saver:
            if os.fork() == 0:
                try:
                    saver.save({}, step=1)
                except ckpt.UsageError:
                    sys.exit(0)  # through the with block and the exit handlers
                os._exit(1)
            assert os.wait()[1] == 0
            saver.save({}, step=2)
    """)
    succeed(trainer)
    assert stored_steps(root) == [2]


def test_a_program_that_never_closes_waits_for_its_save(root: Path, processes: Processes) -> None:
    succeed(
        processes.start(
            "saver = ckpt.Saver(ROOT); saver.save({'b': bytes(1 << 24)}, step=1, background=True)"
        )
    )
    assert stored_steps(root) == [1]


def test_the_agent_outlives_signals_to_the_whole_job(root: Path, processes: Processes) -> None:
    trainer = processes.start("""
        with ckpt.Saver(ROOT) as saver:
            for step in saver.steps({}, 10**9):
                if step == 0:
                    print(saver._session.host.agent.pid)
    """)
    agent = int(read_line(trainer))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1) * 2:
        os.kill(agent, number)
    os.killpg(trainer.pid, signal.SIGTERM)
    assert trainer.wait() == 75
    assert len(stored_steps(root)) == 1 and not is_running(agent)


def test_the_last_save_is_given_up_after_the_grace_period(processes: Processes) -> None:
    stopping, stuck = processes.start_ranks(
        2,
        """
        saver = ckpt.Saver(ROOT)
        try:
            for step in saver.steps({}, 9, every=1, grace=0.5):
                if RANK == 1:
                    sys.stdin.read()
                signal.raise_signal(signal.SIGTERM)
        except ckpt.Error as error:
            print(repr(error))
        """,
    )
    assert "grace period" in read_line(stopping)
    assert stuck.poll() is None


def test_a_rank_that_fails_alone_fails_all_and_holds_up_none(root: Path, processes: Processes) -> None:
    script = """
        import numpy as np, pytest

        class Picky:
            value = 0
            def state_dict(self): return {"value": self.value}
            def load_state_dict(self, state):
                assert RANK == 0 or state["value"] == 0
                self.value = state["value"]

        with ckpt.Saver(ROOT) as saver:
            for bad in (0, 1):
                for background in (False, True):
                    with pytest.raises(ckpt.Error, match="x is a object"):
                        saver.save({"x": object() if RANK == bad else 1}, step=1, background=background)
                        saver.wait()
            with pytest.raises((ckpt.Error, TypeError)):
                saver.save({}, step="one" if RANK else 1)
            with pytest.raises(ckpt.Error):
                saver.save({"w": ckpt.Replicated(np.ones(1 + RANK))}, step=1)
            saver.save({"w": np.ones(2), "p": {"value": 5}}, step=2)

            state = {"w": np.zeros(2 + RANK)}
            with pytest.raises(ckpt.IncompatibleError, match=r"w is F64 \\[3\\] here"):
                saver.load(state)
            assert not state["w"].any()
            state = {"w": np.zeros(2), "p": Picky()}
            with pytest.raises(ckpt.IncompatibleError, match="p refused"):
                saver.load(state)
            assert not state["w"].any() and state["p"].value == 0
            saver.save({}, step=3)
    """
    succeed(*processes.start_ranks(2, script))
    assert stored_steps(root) == [2, 3]


@pytest.mark.parametrize("dying", [0, 1])
def test_a_dead_rank_fails_the_others_at_once(root: Path, processes: Processes, dying: int) -> None:
    script = f"""
        saver = ckpt.Saver(ROOT)
        saver.save({{}}, step=1)
        if RANK == {dying}:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            saver.save({{}}, step=2)
        except ckpt.Error:
            sys.exit(3)
    """
    assert processes.start_ranks(2, script)[1 - dying].wait(30) == 3
    assert stored_steps(root) == [1]


def test_nothing_is_taken_for_replicated_by_its_name(root: Path, processes: Processes) -> None:
    script = """
        import numpy as np, random

        def make(own, same):
            return {
                "own": {"w": np.full(2, own), "position": own},
                "equal": {"w": np.full(2, same), "lr": same},
                "marked": ckpt.Replicated({"a": np.full(9, same), "b": np.full(9, same)}),
            }

        random.seed(RANK)
        with ckpt.Saver(ROOT) as saver:
            saver.save(make(RANK + 1, 7), step=1)
            drawn, state = random.random(), make(0, 0)
            saver.load(state, generators=True)
        assert repr(state) == repr(make(RANK + 1, 7)) and random.random() == drawn
    """
    succeed(*processes.start_ranks(3, script))
    each = [f"rank-0000{rank}/{key}.w" for rank in range(3) for key in ("equal", "own")]
    assert stored_names(root, 1) == ["marked.a", "marked.b", *each]

    # On another number of ranks, only what all saved alike has a place.
    script = """
        import numpy as np, pytest
        with ckpt.Saver(ROOT) as saver:
            own, equal = {"w": np.zeros(2, int), "position": 0}, {"w": np.zeros(2, int), "lr": 0}
            both = "own.w differs among the 3 .*\\n.*own.position differs"
            with pytest.raises(ckpt.IncompatibleError, match=both):
                saver.load({"own": own, "equal": equal})
            saver.load({"own": ckpt.Replicated(own), "equal": equal})
        assert (own["w"][0], own["position"], equal["w"][0], equal["lr"]) == (1, 1, 7, 7)
    """
    for size in (1, 2):
        succeed(*processes.start_ranks(size, script))


def test_sigterm_through_ckpt_run(root: Path, processes: Processes) -> None:
    trainer = "import ckpt\nfor step in ckpt.Saver('root').steps({}, 10**9):\n    step or print(flush=True)"
    command = [BINARY, "run", "other-root", "--", sys.executable, "-c", trainer]
    supervisor = processes.start(f"os.execvp({BINARY!r}, {command!r})")
    read_line(supervisor)
    supervisor.terminate()
    supervisor.wait()
    assert len(stored_steps(root)) == 1
