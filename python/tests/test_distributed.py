"""PyTorch's parallel wrappers, over gloo. The ranks run distributed_ranks.py."""

from pathlib import Path

from rig import Processes, stored_names

import ckpt

RANKS = Path(__file__).with_name("distributed_ranks.py")


def test_fsdp_saved_on_two_ranks_loads_on_one_and_three_and_warm_starts_a_changed_model(processes) -> None:
    processes.run_file(2, RANKS, "fsdp_save", "save_first_stage")
    processes.run_file(1, RANKS, "fsdp_load")
    processes.run_file(3, RANKS, "fsdp_load", "warm_start")


def test_ddp_optimizers_placements_and_sigterm(tmp_path: Path, processes: Processes) -> None:
    processes.run_file(
        2,
        RANKS,
        "ddp",
        "placements",
        "sigterm",
        "optimizers",
        "hidden_state",
        "overlap_and_in_place",
        "saves_to_memory",
    )
    processes.run_file(3, RANKS, "zero_from_other_ranks", "buckets")
    names = stored_names(tmp_path / "ddp", 1)
    assert {"model.0.weight", "model.1.running_mean", "optimizer.state.model.0.weight.exp_avg"} < set(names)
    assert [name for name in names if "rank-" in name] == [f"rank-0000{rank}/local.weight" for rank in (0, 1)]
    assert len(names) == len(set(names))

    assert stored_names(tmp_path / "placements", 1) == [
        *("columns", "columns", "few_rows", "few_rows", "rank-00000/stage", "rank-00001/stage", "replicated")
    ]
    assert len(ckpt.Reader(tmp_path / "sigterm").list()) == 1
