"""What show and diff say of a Python state, and which checkpoints an average takes."""

import json

import numpy as np
import pytest
import safetensors.numpy
from test_import import run

import ckpt


def save(root, *states):
    with ckpt.Saver(root) as saver:
        for step, state in enumerate(states):
            saver.save(state, step=step)


def test_show_prints_and_filters_plain_values(root):
    groups = [{"lr": 1e-4, "betas": (0.9, 0.99)}]
    odd = {7: 2**63 + 1, "loss": np.float32(0.1), "best": float("inf"), "text": "x" * 99}
    save(root, {"model": {"w": np.ones(2)}, "groups": groups, "odd": odd})
    parts = {part["name"]: part for part in json.loads(run("show", root, "--json"))["parts"]}
    assert {value["path"]: value["value"] for value in parts["values"]["values"]} == {
        "groups.0.lr": 1e-4,
        "groups.0.betas": [0.9, 0.99],
        "odd.7": 2**63 + 1,
        "odd.loss": 0.1,
        "odd.best": "inf",
        "odd.text": odd["text"],
    }
    shown = run("show", root, "--match", "*.lr", "--match", "model.*")
    rows = [line.split() for line in shown.splitlines() if line.startswith(" ") and "." in line]
    assert sorted(rows) == [["groups.0.lr", "0.0001"], ["model.w", "F64", "[2]", "16", "B"]]
    assert "nothing in checkpoint 1 matches" in run("show", root, "--match", "lr", fails=True)
    assert "no rank 1" in run("show", root, "--rank", 1, fails=True)


def test_diff_names_values_and_crosses_roots(root, tmp_path):
    save(root, {"model": {"w": np.ones(2), "b": np.ones(1)}, "lr": 0.5, "seed": 1, "old": None})
    save(tmp_path / "other", {"model": {"w": np.ones(2), "b": np.zeros(1)}, "lr": 0.25, "seed": 1})
    safetensors.numpy.save_file({"w": np.ones(2), "b": np.zeros(1)}, tmp_path / "w.safetensors")
    run("import", tmp_path / "plain", tmp_path / "w.safetensors")
    diffs = [
        json.loads(run("diff", root, 1, tmp_path / name, "latest", "--json")) for name in ("other", "plain")
    ]
    assert diffs[0]["values"] == [
        {"name": "lr", "change": "changed", "before": "0.5", "after": "0.25"},
        {"name": "old", "change": "removed", "before": "null"},
    ]
    for diff in diffs:
        assert [(t["name"], t["drift"]["largest"]) for t in diff["tensors"]] == [("tensors/model.b", 1)]
        assert diff["same_tensors"] == 1
    assert "0.5 -> 0.25" in run("diff", root, 1, tmp_path / "other", 1)


def test_an_average_takes_in_no_damage(root, tmp_path):
    save(root, *({"w": np.full(1, value)} for value in (1.0, 10.0, 3.0)))
    (file,) = (root / "ckpt-00000002/tensors").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    reader, out = ckpt.Reader(root), tmp_path / "mean.safetensors"
    with pytest.raises(ckpt.CorruptError):
        reader.export(out, average="last=2")
    run("verify", root, fails=True)
    with pytest.raises(ckpt.NoCheckpointError, match="only 2"):
        reader.export(out, average="last=3")
    for wrong in (
        {"average": [3, "latest"]},
        {"average": []},
        {"average": [1], "number": 3},
        {"dtype": "int8"},
    ):
        with pytest.raises(ckpt.UsageError):
            reader.export(out, **wrong)
    assert not out.exists()
    assert reader.export(out, average="last=2", dtype=np.float32).averaged == (1, 3)
    assert safetensors.numpy.load_file(out)["w"].tobytes() == np.float32(2).tobytes()


def test_an_export_passes_over_what_has_diverged(root, tmp_path):
    save(root, *({"model": {"w": np.full(1, value)}} for value in (1.0, np.nan, 3.0, np.nan)))
    reader, out = ckpt.Reader(root), tmp_path / "out.safetensors"
    assert "diverged checkpoint" in run("export", root, out)
    assert safetensors.numpy.load_file(out)["model.w"] == 3
    assert reader.export(out, average="last=2", force=True).averaged == (1, 3)
    assert safetensors.numpy.load_file(out)["model.w"] == 2
    assert reader.export(out, number=4, force=True).number == 4
    ckpt.remove(root, 1, 3)
    with pytest.raises(ckpt.DivergedError):
        reader.export(out, force=True)
