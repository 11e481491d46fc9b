"""Real processes: two under jax.distributed, and the example under SIGKILL."""

import json
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax_ranks import SPECS
from jax_rig import grid, put, sharded
from rig import command, read_line, remote_root, stored_steps, succeed, wait_until

import ckpt

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples/jax/train.py"


def start(processes, file, *args, **env):
    script = f"""
        import runpy
        sys.argv, sys.path[0] = {[str(file), *map(str, args)]!r}, {str(file.parent)!r}
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    return processes.start(script, **env)


def start_two(processes, scenario, root, **env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [start(processes, HERE / "jax_ranks.py", port, rank, scenario, root, **env) for rank in (0, 1)]


def test_two_processes_stop_together_and_one_resumes_on_another_mesh(processes):
    root = remote_root("CKPT_TEST_S3")
    ranks = start_two(processes, "until_stopped", root)
    assert [read_line(rank) for rank in ranks] == ["training"] * 2
    ranks[1].send_signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [75, 75]

    sharding = sharded(None, "y", shape=(1, 4))
    state = {"params": {name: put(grid(4, 4), sharding) for name in SPECS}, "key": jax.random.key(9)}
    with ckpt.Saver(root) as saver:
        step = saver.steps(state, 0).step
    assert step > 5 and jax.random.key_data(state["key"]).tolist() == [0, 0]
    for array in state["params"].values():
        assert array.sharding == sharding and np.array_equal(array, grid(4, 4) + step)


def test_shards_and_replicas_across_processes(processes, root):
    succeed(*start_two(processes, "shards", root))


@pytest.mark.long
def test_a_signal_that_jax_has_taken_stops_the_loop(processes, root):
    assert [rank.wait() for rank in start_two(processes, "stopped_before_the_loop", root)] == [75, 75]
    assert stored_steps(root) == [1]


@pytest.mark.long
@pytest.mark.parametrize("size", [1, 2])
def test_the_example_ends_alike_however_it_is_killed(processes, root, size):
    def run(root):
        if size == 2:
            return start_two(processes, "example", root, STEPS="200")
        return [start(processes, EXAMPLE, root, "--steps", 200)]

    def digests(ranks):
        succeed(*ranks)
        return [rank.stdout.read().split("digest")[1] for rank in ranks]

    unbroken, rng = digests(run(root.with_name("unbroken"))), random.Random(size)
    for _ in range(3):
        ranks = run(root)
        goal = int(read_line(ranks[0]).split()[-1]) // 10 + rng.randrange(1, 4)
        wait_until(lambda goal=goal: any(int(found.name[5:]) >= goal for found in root.glob("ckpt-*")))
        for rank in ranks:
            rank.kill()
        assert [rank.wait() for rank in ranks] == [-signal.SIGKILL] * size
    assert digests(run(root)) == unbroken


@pytest.mark.long
def test_rehearsals(root, tmp_path):
    def verdict(file):
        try:
            return json.loads(command("rehearse", "--json", "--steps=9", "--", sys.executable, file, root))
        except subprocess.CalledProcessError as error:
            return json.loads(error.stdout)

    assert verdict(EXAMPLE)["verdict"] == "exact"
    forgetful = tmp_path / "forgetful.py"
    source = EXAMPLE.read_text().replace(' "key": jax.random.key(1),', "").replace('state["key"]', "key")
    forgetful.write_text(source.replace("    batches = ", "    key = jax.random.key(1)\n    batches = "))
    found = verdict(forgetful)
    assert found["verdict"] == "differs" and "key" in json.dumps(found["causes"])
