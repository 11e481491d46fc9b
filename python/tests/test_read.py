"""Reader.read, and loads of what no Python Saver wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rig
import torch
from safetensors.torch import load_file, save_file

import ckpt

GOLDEN = Path(__file__).parents[2] / "internal/testing/compat/testdata/format1"


def new_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def write_folder(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, bytes):
            (folder / name).write_bytes(contents)
        elif name.endswith(".json"):
            (folder / name).write_text(json.dumps(contents))
        else:
            save_file(dict(contents), folder / name)
    return folder


def commit(root, files):
    rig.command("commit", root, write_folder(root.parent / "folder", files))
    shutil.rmtree(root.parent / "folder")


def in_shards(weights, *, has_index):
    names = {key: f"model-0000{int(key[0]) + 1}-of-00002.safetensors" for key in weights}
    files = {name: {key: weights[key] for key in weights if names[key] == name} for name in names.values()}
    return files | ({"model.safetensors.index.json": {"weight_map": names}} if has_index else {})


def by_saver(root, weights):
    with ckpt.Saver(root) as saver:
        saver.save({"model": weights}, step=0)


def by_import(root, weights):
    rig.command("import", root, write_folder(root.parent / "in", in_shards(weights, has_index=True)))


WRITERS = {
    "saver": by_saver,
    "import": by_import,
    "folder": lambda root, weights: commit(root, {"model.safetensors": weights, "optimizer.pt": b"?"}),
    "shards": lambda root, weights: commit(root, in_shards(weights, has_index=False)),
    "index, and a stale shard": lambda root, weights: commit(
        root,
        in_shards(weights, has_index=True)
        | {"model-00001-of-00003.safetensors": new_model(9).state_dict(), "broken.safetensors": b"?"},
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_gives_the_same_tree(root, writer):
    want = dict(new_model(1).state_dict())
    WRITERS[writer](root, want)
    reader, model = ckpt.Reader(root), new_model(2)
    assert_same(reader.read("model"), want)
    assert_same(reader.read("model.1.bias"), want["1.bias"])
    assert_same(reader.read("model.0", 1), {"weight": want["0.weight"], "bias": want["0.bias"]})
    with pytest.raises(
        ckpt.IncompatibleError, match=r"no model\.0\.wieght: model\.0 has (weight|bias), (b|w)"
    ):
        reader.read("model.0.wieght")
    reader.load({"model": model})
    assert_same(dict(model.state_dict()), want)

    model = new_model(3)
    with ckpt.Saver(root) as saver:
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        for resume in (saver.load, lambda state: saver.steps(state, 9)):
            with pytest.raises(
                ckpt.IncompatibleError, match=r"optimizer is not in the.*\n.*checkpoint has .*model"
            ):
                resume(state)
        assert_same(model.state_dict(), new_model(3).state_dict())
        saver.load({"model": model})
        saver.save(state, step=0)
    assert_same(reader.read("model"), want)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writers_weights_bend(root, writer):
    want = new_model(1).state_dict()
    WRITERS[writer](root, dict(want))
    net = torch.nn.ModuleDict(
        {"0": torch.nn.Linear(3, 6), "head": torch.nn.Linear(4, 2), "new": torch.nn.Linear(1, 1)}
    )
    rename = {"model": "net", "model.1": "net.head"}
    loaded = ckpt.Reader(root).load(
        {"net": net.double()}, strict=False, cast=True, resize=True, rename=rename
    )
    assert loaded.missing == ["net.new.weight", "net.new.bias"]
    assert_same([net["0"].weight[:4], net.head.bias], [want["0.weight"].double(), want["1.bias"].double()])


def test_plain_values_and_whole_states(root):
    state = {"run": {"lr": 0.5, "best": None, 7: (1, b"x"), "a.b": [np.arange(3)]}}
    reader = ckpt.Reader(root)
    with pytest.raises(ckpt.NoCheckpointError):
        reader.read("run")
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        saver.save({"run": {"lr": 0.25, "w": torch.ones(9)}}, step=2)
    assert [reader.read(f"run.{key}", 1) for key in ("lr", "best", "7", "7.1")] == [
        0.5,
        None,
        (1, b"x"),
        b"x",
    ]
    assert repr(reader.read("", "step=1")) == repr(state) and reader.read("run.a.b.0", 1).tolist() == [
        0,
        1,
        2,
    ]
    assert reader.read("run.lr") == 0.25
    for path, error in {
        "run.lr.x": "run.lr holds nothing further",
        "run.": "run has lr",
        "x": "checkpoint has run",
    }.items():
        with pytest.raises(ckpt.IncompatibleError, match=error):
            reader.read(path)
    with pytest.raises(ckpt.UsageError, match="a path is text"):
        reader.read(("run", "lr"))
    rig.flip_last_byte(root, 2)
    assert reader.read("run")["lr"] == 0.5


@pytest.mark.parametrize("store", ["compressed", "incremental", "ranks"])
def test_what_go_has_saved(store):
    """These are of the first stored format. Two ranks saved the last in shards."""
    reader, want = ckpt.Reader(GOLDEN / store), ckpt.Reader(GOLDEN / "plain").read("")
    assert want["settings"] == {"step": 3} and want["frozen"]["base"].dtype == torch.bfloat16
    stored = load_file(next(GOLDEN.glob("plain/ckpt-00000003/weights/**/*.safetensors")))
    assert_same(list(want["weights"].values()), list(stored.values()))
    assert_same(reader.read(""), want)
    reader.load(state := {"weights": {"w": np.zeros((4, 512), "f4")}, "settings": None})
    assert state["weights"]["w"].tolist() == want["weights"]["w"].tolist() and state["settings"] == {
        "step": 3
    }
    with pytest.raises(ckpt.IncompatibleError, match=r"No path leads into users \(a sparse-table\)"):
        ckpt.Reader(GOLDEN / "tables").read("users")


def test_files_of_a_folder(root):
    weights = {"w": torch.ones(2)}
    files = {"state.json": {"$step": 3, "loss": [float("inf")]}, "unet/model.fp16.safetensors": weights}
    commit(root, files | {"bad.json": b"{", "lfs.safetensors": b"version", "optimizer.pt": b"?"})
    reader = ckpt.Reader(root)
    assert reader.read("state") == files["state.json"]
    reader.load(state := {"losses": None}, rename={"state.loss": "losses"})
    assert state == {"losses": [float("inf")]}
    with pytest.raises(ckpt.IncompatibleError, match="is not JSON"):
        reader.load(state, rename={"bad": "losses"})
    assert_same(reader.read("unet"), {"model.fp16": weights})
    errors = {"bad": "bad.json is not JSON", "lfs": "lfs.safetensors", "optimizer": "unet.*into optimizer.pt"}
    for path, error in errors.items():
        with pytest.raises(ckpt.IncompatibleError, match=error):
            reader.read(path)


@pytest.mark.parametrize("has_index", [False, True])
def test_model_that_lacks_a_shard_is_refused(root, has_index):
    files = in_shards(new_model(1).state_dict(), has_index=has_index)
    del files["model-00002-of-00002.safetensors"]
    commit(root, files)
    with pytest.raises(ckpt.IncompatibleError, match=r"is not there|not one whole model"):
        ckpt.Reader(root).read("model")


def test_ranks_must_agree_or_be_named(processes, tmp_path):
    script = """
        import numpy as np
        state = {"same": np.ones(2), "own": np.full(2, RANK), f"stage{RANK}": RANK}
        state["all"] = ckpt.Replicated([RANK])
        with ckpt.Saver(ROOT) as saver:
            saver.save(state, step=1)
        with ckpt.Store("folders") as store, store.save(step=1) as folder:
            from safetensors.numpy import save_file
            save_file({"same": state["same"], "own": state["own"]}, folder / "model.safetensors")
    """
    rig.succeed(*processes.start_ranks(2, script))
    for reader, at in ((ckpt.Reader(tmp_path / "root"), ""), (ckpt.Reader(tmp_path / "folders"), "model.")):
        assert reader.read(f"{at}same").tolist() == reader.read(f"{at}own", rank=1).tolist() == [1, 1]
        with pytest.raises(ckpt.IncompatibleError, match=f"different values as {at}own; pick one with rank="):
            reader.read(f"{at}own")
        with pytest.raises(ckpt.IncompatibleError, match="no rank 2"):
            reader.read(f"{at}own", rank=2)
    assert [ckpt.Reader(tmp_path / "root").read(path) for path in ("stage1", "all.0")] == [1, 0]


def bytes_read():
    """Linux adds a child's count to its parent's once the child has ended."""
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it counts with Linux's /proc")
@pytest.mark.parametrize("writer", ["saver", "import", "folder"])
def test_read_fetches_only_what_it_returns(root, writer):
    size = 8 << 20
    weights = {f"{i // 2}.{i}": torch.full((size,), i, dtype=torch.uint8) for i in range(4)}
    if writer == "folder":
        commit(root, {"model.safetensors": weights, "tokenizer.json": "x" * size})
    else:
        WRITERS[writer](root, weights)
    before = bytes_read()
    got = ckpt.Reader(root).read("model.1.2")
    # The header, and the tensor's two ends, cost parts of other chunks.
    assert size <= bytes_read() - before < size + (3 << 20)
    assert got.equal(weights["1.2"])


def test_saver_refuses_a_folder_of_other_checkpoints(root):
    write_folder(root, {"weights/model.safetensors": new_model(1).state_dict()})
    with pytest.raises(ckpt.IncompatibleError, match=f"start at step 0.*ckpt import --step STEP {root} PATH"):
        ckpt.Saver(root)
    assert [path.name for path in root.iterdir()] == ["weights"]
    rig.command("import", "--step", 7, root, root / "weights/model.safetensors")
    model = new_model(2)
    with ckpt.Saver(root) as saver:
        assert saver.steps({"model": model}, 9).step == 7
    assert_same(model.state_dict(), new_model(1).state_dict())
    ckpt.Saver(root / "weights", allow_foreign=True).close()
    ckpt.Saver(root / "weights").close()  # a job that is killed before its first save can restart


def test_trainer_under_ckpt_run_starts_from_an_import(processes, root):
    by_import(root, new_model(1).state_dict())
    shapes = {key: tuple(value.shape) for key, value in new_model(1).state_dict().items()}
    script = f"""
        import numpy as np
        state = dict(model={{key: np.zeros(shape, "f4") for key, shape in {shapes}.items()}})
        with ckpt.Saver(ROOT) as saver:
            saver.load(state)
            saver.save(state, step=1)
    """
    rig.succeed(processes.start(script, below=[rig.BINARY, "run", "root", "--"]))
    assert ckpt.Reader(root).read("model.1.bias", "step=1").tolist() == new_model(1)[1].bias.tolist()
