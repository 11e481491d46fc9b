"""ckpt rehearse, with real trainers and real kills."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from rig import BINARY, stored_steps

import ckpt

TRAINER = Path(__file__).with_name("rehearsed.py")

# It needs no PyTorch, and so starts in a moment.
PLAIN = """
    import ckpt, os, random, sys
    random.seed(0)
    state, count, logged = {"x": 0.0}, 0, []
    with ckpt.Saver("root", cache_dir="cache") as saver:
        for step in saver.steps(state, total=1000, every=500):
            count += 1
            state["x"] += random.random() + EXTRA
            logged.append(state["x"])
            print("step", step)
"""


def rehearse(folder, *command, steps=6, flags=("--json",)):
    done = subprocess.run(
        [BINARY, "rehearse", *flags, f"--steps={steps}", f"--scratch={folder}", "--", *map(str, command)],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not list(folder.glob("ckpt-rehearsal-*"))
    return done


def script(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return sys.executable, "train.py"


def verdict(done):
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["verdict"] == "exact" else 7), done.stderr
    return result


def test_an_exact_trainer_is_killed_and_its_root_is_left_alone(tmp_path, root):
    with ckpt.Saver(root) as real_job:
        real_job.save({"x": 5.0}, step=700)
        before = sorted(root.rglob("*"))
        done = rehearse(tmp_path, *script(tmp_path, PLAIN.replace("EXTRA", "0")))
        assert sorted(root.rglob("*")) == before and not (tmp_path / "cache").exists()
        real_job.save({"x": 6.0}, step=701)  # it has not been fenced
    result = verdict(done)
    assert (result["verdict"], result["kills"], result["start_over"]) == (
        "exact",
        [1, 3, 5],
        ["count", "logged"],
    )


def test_a_counter_that_is_left_out_is_named(tmp_path):
    command = script(tmp_path, PLAIN.replace("EXTRA", "count"))
    result = verdict(rehearse(tmp_path, *command))
    assert (result["verdict"], result["step"], result["paths"]) == ("differs", 2, ["x"])
    assert result["causes"] == [
        "count (a counter: int) is not restored: it is 1, and 2 in an unbroken run. Put it in the state"
    ]
    assert rehearse(tmp_path, *command, flags=()).stdout.startswith("differs: at step 2")


def test_a_replay_buffer_is_exact_in_the_state_and_missed_outside_it(tmp_path):
    text = """
        import ckpt, numpy
        replay = []
        state = {"seen": numpy.zeros(2), "replay": REPLAY}
        with ckpt.Saver("root") as saver:
            for step in saver.steps(state, 99):
                replay.append((state["seen"], state["seen"] + 1))
                state["seen"] = replay[-1][1]
    """
    results = [
        verdict(rehearse(tmp_path, *script(tmp_path, text.replace("REPLAY", held)), steps=3))
        for held in ("replay", "0")
    ]
    assert [(result["verdict"], result["paths"][:1]) for result in results] == [
        ("exact", []),
        ("differs", ["replay"]),
    ]


def test_a_loop_of_ones_own_that_reads_its_root_first(tmp_path, root):
    text = """
        import ckpt
        state = {"x": 0}
        resumes = ckpt.Reader("root").list()
        with ckpt.Saver("root") as saver:
            first = saver.load(state).step if resumes and LOADS else 0
            for step in range(first + 10, 50, 10):
                state["x"] += step
                saver.save(state, step=step, background=True)
    """
    with ckpt.Saver(root) as saver:
        saver.save({"x": -1}, step=10)
    assert verdict(rehearse(tmp_path, *script(tmp_path, text.replace("LOADS", "True"))))["steps"] == 4
    result = verdict(rehearse(tmp_path, *script(tmp_path, text.replace("LOADS", "False"))))
    assert "has not resumed" in result["causes"][0]
    assert stored_steps(root) == [10]


def test_a_restart_that_fails_differs_and_a_trainer_that_fails_is_an_error(tmp_path):
    text = PLAIN.replace("EXTRA", "(step == count - 1 or sys.exit(3))")
    assert "has failed (exit status 3)" in verdict(rehearse(tmp_path, *script(tmp_path, text)))["causes"][0]
    for command, message in ((["false"], "failed without being killed"), (["true"], "must save")):
        done = rehearse(tmp_path, *command)
        assert (done.returncode, done.stdout) == (1, "") and message in done.stderr


def test_nothing_in_a_rehearsal_writes_to_a_real_root(tmp_path, root):
    (tmp_path / "files").mkdir()
    with ckpt.Saver(root) as saver:
        saver.save({}, step=1)
        before = sorted(root.rglob("*"))
        assert "no real root" in rehearse(tmp_path, BINARY, "commit", root, "files", "--step=2").stderr
        for call in (
            "remove('root', 1)",
            "rollback('root', 1)",
            "Reader('root').annotate(1, labels={'a': 'b'})",
        ):
            assert "Traceback" in rehearse(tmp_path, sys.executable, "-c", f"import ckpt; ckpt.{call}").stderr
        assert sorted(root.rglob("*")) == before


def test_a_run_outside_a_rehearsal_is_never_sent_to_a_scratch_root(tmp_path, root, monkeypatch):
    command = [BINARY, "rehearse", "--", "sh", "-c", 'echo "$CKPT_REHEARSAL"; exec sleep 600']
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
        try:
            monkeypatch.setenv(
                "CKPT_REHEARSAL", next(line for line in running.stderr if line[0] == "/").strip()
            )
            with pytest.raises(ckpt.UsageError, match="has not started this process"):
                ckpt.Saver(root)
        finally:
            running.terminate()
    with pytest.raises(ckpt.UsageError, match="cannot be reached.*unset that variable"):
        ckpt.Saver(root)


def test_a_scheduler_and_an_average_that_are_left_out_are_named(tmp_path):
    result = verdict(rehearse(tmp_path, sys.executable, TRAINER, "root", "scheduler average", steps=2))
    assert (result["verdict"], result["paths"]) == ("differs", ["optimizer.param_groups.0.lr"])
    assert [cause.partition(" is not")[0] for cause in result["causes"]] == [
        "average (Sequential)",
        "scheduler (a scheduler: LambdaLR)",
    ]


def test_what_repeats_is_compared_although_the_weights_do_not(tmp_path):
    result = verdict(rehearse(tmp_path, sys.executable, TRAINER, "root", "noise data", steps=2))
    assert (result["verdict"], result["step"]) == ("not-repeatable", 1)
    rest = result["repeatable"]
    assert (rest["step"], rest["paths"]) == (2, ["batches", "inputs"])
    assert any("batches" in cause for cause in rest["causes"])


@pytest.mark.long
def test_under_torchrun(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    assert verdict(rehearse(tmp_path, *torchrun, TRAINER, "root", "none", steps=3))["verdict"] == "exact"


def test_a_rare_writer_that_overlap_could_miss_is_found(tmp_path):
    trainer = """
        import ckpt, torch
        weight = torch.zeros(1 << 15)
        optimizer = torch.optim.SGD([weight])
        with ckpt.Saver("root") as saver:
            for step in saver.steps({"w": weight, "optimizer": optimizer}, 1000, every=500, overlap=True):
                weight.data[7] += step == 4
                optimizer.step()
    """
    done = rehearse(tmp_path, *script(tmp_path, trainer))
    assert done.returncode != 0 and "shape [32768], or its optimizer state, changes" in done.stderr
