"""ckpt report agrees with a trainer's own log."""

import itertools
import json
import os
import signal
import time

import pytest
from rig import command, read_line

import ckpt

# It logs when each step begins and ends, and then does what EVENTS says for that step.
TRAINER = """
    events = eval(os.environ["EVENTS"])
    with ckpt.Saver(ROOT, keep=ckpt.Keep(last=2)) as saver, open("log", "a", buffering=1) as log:
        state = {"blob": bytes(1 << 20)}
        for step in saver.steps(state, 100, every=20, background=False):
            event = events.pop(step, None)
            if event == "back":
                saver.rollback(state, "step=60")
                continue
            if event == "machine":
                print(saver._session.host.agent.pid)
                time.sleep(600)
            if event == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            began = time.time()
            time.sleep(0.02)
            if event == "stop":
                signal.raise_signal(signal.SIGTERM)
            print(os.getpid(), step, began, time.time(), file=log)
"""


# A lost machine's last second is estimated, so only on an idle machine do the times agree closely.
@pytest.mark.parametrize("tolerance", [0.5, pytest.param(0.05, marks=pytest.mark.long)])
def test_the_report_agrees_with_the_log(tmp_path, root, processes, tolerance):
    for events in ({33: "kill"}, {52: "machine"}, {47: "stop"}, {88: "back"}):
        trainer = processes.start(TRAINER, EVENTS=repr(events))
        if "machine" in events.values():
            os.kill(int(read_line(trainer)), signal.SIGKILL)
            trainer.kill()
        trainer.wait()
        time.sleep(0.5)  # the launcher's delay

    log = [tuple(map(float, line.split())) for line in (tmp_path / "log").read_text().splitlines()]
    gaps = [(after[2] - before[3], after[0] != before[0]) for before, after in itertools.pairwise(log)]
    kept = {step: ended - began for _, step, began, ended in log}
    for before, after in itertools.pairwise(log):  # between two steps, all but a save is training too
        if after[1] == before[1] + 1 and after[0] == before[0] and after[1] % 20:
            kept[after[1]] = after[3] - before[3]
    report = json.loads(command("report", root, "--json", "--svg", tmp_path / "timeline.svg"))
    assert [life["ending"] for life in report["history"]] == ["killed", "killed", "stopped", "finished"]
    assert (report["starts"], report["steps_redone"], report["steps_kept"]) == (4, len(log) - 100, 100)
    downtime = sum(gap for gap, is_restart in gaps if is_restart)
    assert report["downtime_seconds"] == pytest.approx(downtime, rel=tolerance)
    assert report["goodput"] == pytest.approx(sum(kept.values()) / (log[-1][3] - log[0][2]), rel=tolerance)
    assert 0 < report["stall_seconds"] <= sum(gap for gap, is_restart in gaps if not is_restart)
    assert report["suggested_interval_steps"] > 0 and "killed" in command("report", root)

    [run] = ckpt.status(root)
    assert (run.restarts, run.goodput) == (3, report["goodput"])
