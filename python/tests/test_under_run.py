"""A Saver below `ckpt run`, which is its host if it has the same root."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from rig import BINARY, Processes, read_line, stored_steps, succeed, wait_until

import ckpt

COUNT = """
    state = {"seen": []}
    with ckpt.Saver(ROOT, **OPTIONS) as saver:
        assert saver._session.host.agent is None
        for step in saver.steps(state, total=6, every=2):
            state["seen"].append(step)
            AT_EACH_STEP
    assert state["seen"] == list(range(6))
"""


def count(options: str = "", at_each_step: str = "pass") -> str:
    return COUNT.replace("**OPTIONS", options).replace("AT_EACH_STEP", at_each_step)


def run(*flags: str) -> list[str]:
    return [BINARY, "run", "root", "--backoff=1ms", *flags, "--"]


@pytest.mark.parametrize("cache", [[], ["--cache-dir=cache"]])
def test_a_killed_trainer_loses_no_save_that_it_began(
    root: Path, processes: Processes, cache: list[str]
) -> None:
    die = "step == 2 * int(os.environ['CKPT_RESTARTS']) + 2 and os.kill(os.getpid(), signal.SIGKILL)"
    succeed(processes.start(count(at_each_step=die), below=run("--max-restarts=2", *cache)))
    assert stored_steps(root) == [2, 4, 6]


def test_sigterm_saves_and_exits_with_75(root: Path, processes: Processes) -> None:
    # The signal is blocked until it has come, by way of the supervisor.
    relay = (
        "step == 2 and (signal.pthread_sigmask(signal.SIG_BLOCK, [15]), os.kill(os.getppid(), 15), "
        "signal.sigwait([15]), signal.pthread_sigmask(signal.SIG_UNBLOCK, [15]), signal.raise_signal(15))"
    )
    supervisor = processes.start(count(at_each_step=relay), below=run())
    assert (supervisor.wait(), stored_steps(root)) == (75, [2, 3])


@pytest.mark.parametrize(("ours", "flag", "kept"), [(1, 2, [4, 6]), (2, 1, [4, 6]), (None, 1, [6])])
def test_the_keep_rules_of_both_apply(root, processes, ours, flag, kept) -> None:
    succeed(processes.start(count(f"keep=ckpt.Keep(last={ours})"), below=run(f"--keep-last={flag}")))
    assert stored_steps(root) == kept


@pytest.mark.parametrize(
    ("options", "flag", "advice"),
    [
        ("keep=ckpt.Keep(every=3)", "--keep-every=2", "keep rules"),
        ("cache_dir='cache'", "--merge", "--cache-dir"),
        ("ranks=ckpt.Ranks(0, 2, 'a')", "--cache-dir=cache", "one ckpt run for each rank"),
    ],
)
def test_options_that_could_lose_a_save_are_refused(root, processes, capfd, options, flag, advice) -> None:
    assert processes.start(count(options), below=run(flag)).wait() == 1
    assert advice in capfd.readouterr().err and stored_steps(root) == []


def test_a_supervisor_for_each_rank(root: Path, processes: Processes) -> None:
    for launch in "ab":
        flags = ["--world-size=2", f"--launch={launch}", "--cache-dir=cache"]
        succeed(*(processes.start(count(), below=run(f"--rank={rank}", *flags)) for rank in range(2)))
    assert [(c.step, c.world_size) for c in ckpt.Reader(root).list()] == [(2, 2), (4, 2), (6, 2)]


def test_several_ranks_below_one_supervisor(root: Path, processes: Processes) -> None:
    launcher = 'export CKPT_WORLD_SIZE=2 CKPT_LAUNCH=$$; CKPT_RANK=1 "$@" & CKPT_RANK=0 "$@" && wait $!'
    for _ in range(2):
        succeed(processes.start(count(), below=[*run(), "sh", "-c", launcher, "sh"]))
    assert [(c.step, c.world_size) for c in ckpt.Reader(root).list()] == [(2, 2), (4, 2), (6, 2)]


def test_a_fenced_trainer_is_not_restarted(root: Path, processes: Processes) -> None:
    newer = "step == 1 and os.system('env -u CKPT_RUN $CKPT_BIN run root -- true')"
    assert processes.start(count(at_each_step=newer), below=run("--max-restarts=3")).wait() == 5
    assert stored_steps(root) == []


def test_a_trainer_of_folders_cannot_start_afresh_over_states(root, processes, capfd) -> None:
    succeed(processes.start(count(), below=run()))
    script = '[ -n "$CKPT_RESUME" ] && mkdir out && "$CKPT_BIN" done out --step 1'
    assert (
        subprocess.run([*run("--keep-last=1"), "sh", "-c", script], cwd=root.parent, check=False).returncode
        == 1
    )
    assert processes.start("ckpt.Store()", below=run()).wait() == 1
    assert capfd.readouterr().err.count("holds the states of a Python ckpt.Saver") >= 2
    assert stored_steps(root) == [2, 4, 6]


@pytest.mark.parametrize("its_root", [[], ["root"]])
def test_a_stop_gives_75_whatever_the_launcher_makes_of_it(root, processes, its_root) -> None:
    script = count(at_each_step="step == 2 and signal.raise_signal(signal.SIGUSR1)")
    script = script.replace("assert saver._session.host.agent is None", "")
    below = [BINARY, "run", *its_root, "--max-restarts=1", "--", "sh", "-c", '"$@"; exit 1', "sh"]
    assert (processes.start(script, below=below).wait(), stored_steps(root)) == (75, [2, 3])


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="a PID namespace needs root")
@pytest.mark.parametrize("cache", [None, "cache"])
def test_as_a_first_process_it_lets_the_agent_finish(root, processes, cache) -> None:
    script = f"""
        import numpy
        saver = ckpt.Saver(ROOT, cache_dir={cache!r})
        saver.save({{"weights": numpy.ones(2**22)}}, step=7, background=True)
        saver._session.host.agent.send_signal(signal.SIGSTOP)
        print("saving")
        input()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    container = ["unshare", "--pid", "--kill-child", "--mount-proc", BINARY, "run", "--"]
    outside = processes.start(script, below=container)
    assert read_line(outside) == "saving"
    (first,) = children(outside.pid)
    ((trainer, agent),) = [(child, below) for child in children(first) for below in children(child)]
    print(file=outside.stdin, flush=True)
    wait_until(lambda: not Path(f"/proc/{trainer}").exists())
    with pytest.raises(subprocess.TimeoutExpired):
        outside.wait(0.2)  # the namespace would end with its first process
    os.kill(agent, signal.SIGCONT)
    assert (outside.wait(), stored_steps(root)) == (128 + signal.SIGKILL, [7])
