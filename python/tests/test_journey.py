"""The life of a small Transformers model, with nothing of ours but the installed wheel."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import read_line, remote_root

import ckpt

PROGRAMS = Path(__file__).with_name("journey")


class User:
    """Runs programs in a folder of their own, where the checkout cannot be found."""

    def __init__(self, folder, memory):
        self.memory, self.started = Path(memory), []
        self._folder, site = folder, folder / "site"
        pip = [sys.executable, "-m", "pip", "--quiet"]
        offline = ["--no-index", "--no-deps"]
        package = Path(__file__).parents[1]
        subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, package], check=True)
        subprocess.run([*pip, "install", *offline, "--target", site, *folder.glob("*.whl")], check=True)
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("CKPT_")}
        self._env |= {
            "PYTHONPATH": str(site),
            "PATH": f"{site}/bin:/usr/bin:/bin",
            "CKPT_MEMORY_ADDRESS": "127.0.0.1",
        }

    def start(self, *command, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(list(map(str, command)), cwd=self._folder, env=self._env | env, **pipes)
        self.started.append(process)
        return process

    def run(self, *command):
        process = self.start(*command)
        process.communicate()
        assert process.returncode == 0, command

    def pretrain(self, root, total, size=2, **env):
        """Returns the ranks, the step that they go on from, and where each has read it."""
        program = sys.executable, PROGRAMS / "pretrain.py", f"file://{self._folder}/{uuid.uuid4().hex}"
        ranks = [self.start(*program, rank, size, root, self.memory, total, **env) for rank in range(size)]
        _, steps, sources = zip(*(read_line(rank).split() for rank in ranks), strict=True)
        assert len(set(steps)) == 1
        assert "PAUSE_AT" not in env or all(read_line(rank) == "paused" for rank in ranks)
        return ranks, int(steps[0]), sources


@pytest.fixture
def user(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        user = User(tmp_path, memory)
        yield user
        for process in user.started:
            process.kill()
            process.wait()


def statuses(ranks):
    for rank in ranks:
        rank.stdin.write("\n")
        rank.stdin.close()
    return [rank.wait() for rank in ranks]


def kill_with_agent(rank):
    children = Path(f"/proc/{rank.pid}/task/{rank.pid}/children").read_text().split()
    for pid in (*map(int, children), rank.pid):
        os.kill(pid, signal.SIGKILL)
    rank.wait()


@pytest.mark.long
def test_a_model_goes_through_its_life(user, tmp_path):
    root, unbroken = remote_root("CKPT_TEST_S3"), tmp_path / "unbroken"
    assert statuses(user.pretrain(unbroken, 50)[0]) == [0, 0]

    # It is preempted.
    ranks, _, _ = user.pretrain(root, 50, PAUSE_AT="13")
    ranks[1].terminate()
    assert statuses(ranks) == [75, 75]

    # It loses a host, and that host's memory.
    ranks, step, _ = user.pretrain(root, 50, PAUSE_AT="37")
    assert 14 <= step < 37
    time.sleep(2)  # for the copies to arrive
    for rank in ranks:
        kill_with_agent(rank)
    shutil.rmtree(user.memory / "1")

    # It is poisoned, and falls back.
    ranks, step, sources = user.pretrain(root, 50, POISON_AT="44")
    assert 30 < step <= 37 and sources == ("memory", "peer")
    assert 0 not in statuses(ranks)
    ranks, step, _ = user.pretrain(root, 50)
    assert step == 40 and statuses(ranks) == [0, 0]
    reader = ckpt.Reader(root)
    torch.testing.assert_close(reader.read("model"), ckpt.Reader(unbroken).read("model"), rtol=0, atol=0)

    # It goes on with three ranks, and its last two checkpoints are averaged.
    ranks, step, _ = user.pretrain(root, 60, size=3)
    assert step == 50 and statuses(ranks) == [0, 0, 0]
    user.run("ckpt", "export", root, "averaged", "--pretrained", "--average", "last=2", "--dtype", "bfloat16")

    user.run(sys.executable, PROGRAMS / "finetune.py", "averaged", "tuned", "adapter")
    np.save(tmp_path / "head.npy", reader.read("model.lm_head.weight").numpy())
    user.run(os.environ["CKPT_TEST_JAX"], PROGRAMS / "load_in_jax.py", root, "head.npy")
