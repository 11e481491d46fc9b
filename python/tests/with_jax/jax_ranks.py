"""One of two JAX processes with two CPU devices each. Usage: jax_ranks.py PORT RANK SCENARIO ROOT."""

import functools
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax_rig import grid, put, sharded, with_copies

sys.path.insert(0, str(Path(__file__).parents[1]))
from rig import stored_names, wait_until

import ckpt
from ckpt import _peers
from ckpt._engine.load import Candidate

SPECS = {"both": ("x", "y"), "by process": ("x",), "by device": ("y",), "whole": ()}
count = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree), donate_argnums=0)


def new_state(start=0):
    params = {name: put(grid(4, 4) + start, sharded(*spec)) for name, spec in SPECS.items()}
    return {"params": params, "key": jax.random.key(start)}


def until_stopped(root):
    state = new_state()
    with ckpt.Saver(root) as saver:
        for step in saver.steps(state, 10**9, every=1000):
            state["params"] = count(state["params"])
            if step == 5:
                print("training", flush=True)


def stopped_before_the_loop(root):
    with ckpt.Saver(root) as saver:
        steps = saver.steps(new_state(), 10**9)
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(_peers.has_stop_notice)
        for _ in steps:
            pass


def shards(root):
    def own(value):
        local = sharded("y", shape=(1, 2), devices=jax.local_devices())
        return {
            "own": put(grid(4) + value * RANK, local),
            "same": ckpt.Replicated(put(grid(4) * value, local)),
        }

    with ckpt.Saver(root) as saver:
        assert (saver.ranks.rank, saver.ranks.world_size) == (RANK, 2)
        assert not saver.save(new_state(1) | own(1), step=1).unhealthy
        names = [name.partition("@")[0].removeprefix("params.") for name in stored_names(Path(root), 1)]
        assert [names.count(name) for name in (*SPECS, "same")] == [4, 2, 2, 1, 2]

        with pytest.MonkeyPatch.context() as patch:
            read, sizes = Candidate.read, []
            patch.setattr(
                Candidate, "read", lambda *a: sizes.extend(v.form.size for v in a[1].views) or read(*a)
            )
            like = jax.ShapeDtypeStruct((4, 4), "float32", sharding=sharded(None, "x"))
            state = {"params": dict.fromkeys(SPECS, like)}
            saver.load(state)
        assert sizes == [32] * 4  # half of each array, once for both devices
        for array in state["params"].values():
            assert all(np.array_equal(s.data, grid(4, 4)[s.index] + 1) for s in array.addressable_shards)
        saver.load(state := own(0))
        assert (state["own"][0], state["same"].value[1]) == (RANK, 1)

        for copies in ([RANK, RANK], [0, RANK]):
            drifted = with_copies(sharded(), [grid(4) + each for each in copies])
            assert "params" in saver.save({"params": drifted}, step=2).unhealthy
            assert np.array_equal(ckpt.Reader(root).read("params"), grid(4))

        diverged = put(np.where(grid(4) == 3, np.nan, 1).astype("float32"), sharded("x"))
        assert saver.save({"params": diverged}, step=3).diverged
        with pytest.raises(ckpt.Error, match="odd is a"):
            saver.save(new_state() | ({"odd": object()} if RANK else {}), step=4)
    with ckpt.Saver(f"{root}-{RANK}", ranks=ckpt.Ranks()) as alone:
        alone.save({"whole": new_state()["params"]["by device"]}, step=1)
        with pytest.raises(ckpt.UsageError, match="an array over 2 processes"):
            alone.save(new_state(), step=2)


def example(root):
    sys.path.insert(0, str(Path(__file__).parents[3] / "examples/jax"))
    import train

    train.main(root, int(os.environ["STEPS"]))


if __name__ == "__main__":
    address, RANK = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no option for where gloo listens.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    globals()[sys.argv[3]](sys.argv[4])
