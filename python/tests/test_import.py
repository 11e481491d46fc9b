"""Imports of what PyTorch itself writes, and exports of means."""

import argparse
import collections
import datetime
import json
import os
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ckpt

FORMATS = {
    "zip": {},
    "older": {"_use_new_zipfile_serialization": False},
    "zip, protocol 5": {"pickle_protocol": 5},
    "older, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def run(*args, fails=False):
    result = subprocess.run(
        [os.environ.get("CKPT_BIN", "ckpt"), *map(str, args)], capture_output=True, text=True, check=False
    )
    assert bool(result.returncode) == fails, result.stderr
    return result.stderr if fails else result.stdout + result.stderr


def stored(root, *keys):
    state = dict.fromkeys(keys)
    ckpt.Reader(root).load(state)
    return state


def assert_same(got, want, path="top"):
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (want.dtype, want.shape, want.layout), path
        assert bits(got) == bits(want), path
        return
    assert type(got) is type(want), path
    if isinstance(want, dict):
        assert_same(list(got), list(want), path)
        for key in want:
            assert_same(got[key], want[key], f"{path}.{key}")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), path
        for i, item in enumerate(want):
            assert_same(got[i], item, f"{path}.{i}")
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), path
    else:
        assert repr(got) == repr(want), path


def bits(tensor):
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    return flat.copy_(tensor.reshape(-1)).view(torch.uint8).tolist() if tensor.numel() else []


def noise(dtype, *shape):
    data = torch.randint(0, 2 if dtype is torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return data.view(dtype).squeeze(-1)


def trained(seed, width=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    model(torch.randn(4, 2)).exp().sum().backward()
    optimizer.step()
    return model, optimizer


@each_format
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_everything_comes_back_bit_for_bit(root, tmp_path, options):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    dtypes += " uint16 uint32 uint64 float8_e4m3fn float8_e5m2 complex32"
    base, waves, marked = torch.randn(4, 5, 6), torch.randn(3, dtype=torch.complex64), torch.ones(2)
    marked.note = "an attribute"
    state = {
        "dtypes": {name: noise(getattr(torch, name), 2, 3) for name in dtypes.split()},
        "views": [base, base.permute(2, 0, 1), base[1:, ::2, 3], base[2, 3, 4], base[0, 0].expand(3, 6)],
        "more views": (base[:0], base.unfold(2, 3, 1), waves.conj(), waves.clone().conj().imag, marked),
        "tied": {"first": base[1], "second": base[1], "parameter": torch.nn.Parameter(base[1])},
        "keys": {0: 1.0, (1, "a"): None, "$tensor": True, 2.5: -0.0, "a.b": waves, "a": {"b": waves + 1}},
        "numbers": [1e22, 5e-324, float("nan"), float("-inf"), 2**70, -(2**63), 1 - 2j, np.float32(0.1)],
        "texts": ["é\n<😀", "x" * 70_000, b"\x00\xff", b"", bytearray(b"\x80"), Path("/a/../b"), Path()],
        "containers": [{1}, frozenset({2}), range(1, 9, 2), collections.deque([1], 3), collections.deque()],
        "mappings": [collections.Counter("aab"), collections.defaultdict(int, a=1), {}],
        "torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda", 1), datetime.timedelta(1, 2, 3)],
        "numpy": [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.array([1j]), np.random.get_state()],
        "global_step": 70,
    }
    torch.save(state | {"args": argparse.Namespace(lr=0.5)}, tmp_path / "x.pt", **options)
    run("import", root, tmp_path / "x.pt")
    got = stored(root, *state, "args")
    assert_same(got, state | {"args": {"lr": 0.5}})
    assert got["tied"]["first"] is got["tied"]["second"] is got["tied"]["parameter"]
    assert ckpt.Reader(root).list()[0].step == 70


@each_format
def test_a_gpus_file_fills_a_model_and_its_optimizer(root, tmp_path, options, monkeypatch):
    model, optimizer = trained(0)
    want = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    file = tmp_path / "checkpoint.pth.tar"
    torch.save(want, file, **options)
    assert b"cuda:3" in file.read_bytes()
    run("import", root, file)
    model, optimizer = trained(1)
    ckpt.Reader(root).load({"model": model, "optimizer": optimizer})
    assert_same({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, want)
    with pytest.raises(ckpt.IncompatibleError, match="as parameter 0"):
        ckpt.Reader(root).load({"optimizer": trained(1, width=4)[1]})


def test_a_sparse_tensor_fills_a_buffer(root, tmp_path):
    model, graph = torch.nn.Module(), torch.eye(3).to_sparse()
    model.register_buffer("graph", graph * 0)
    torch.save({"model": {"graph": graph}}, tmp_path / "x.pt")
    run("import", root, tmp_path / "x.pt")
    ckpt.Reader(root).load({"model": model})
    assert_same(model.graph, graph)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@each_format
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unknown_objects_are_named_and_left_out_only_on_request(root, tmp_path, options):
    weight, file = torch.randn(3), tmp_path / "x.pt"
    odd = {
        "module": torch.nn.Linear(1, 1),
        "quantized": torch.quantize_per_tensor(weight, 0.1, 0, torch.qint32),
        "meta": torch.empty(1, device="meta"),
        "names": np.array(["a"]),
    }
    torch.save({"odd": odd | {Trap: 1}, "list": [Trap(tmp_path / "ran"), weight]}, file, **options)
    message = run("import", root, file, fails=True)
    assert not root.exists()
    for text in (message, run("import", root, file, "--skip-unknown")):
        assert "list.0 is a posix.mkdir" in text and "a key in odd is" in text
        assert "odd.module is a torch.nn.modules.linear.Linear" in text
        assert all(f"odd.{name} is" in text for name in odd)
    assert_same(stored(root, "odd", "list"), {"odd": {}, "list": [None, weight]})
    assert not (tmp_path / "ran").exists()

    torch.save(odd["module"], file, **options)
    assert "state_dict()" in run("import", root, file, "--skip-unknown", fails=True)


def test_a_folder_of_shards_is_one_model(root, tmp_path):
    model, optimizer = trained(0)
    folder, items = tmp_path / "out", list(model.state_dict().items())
    folder.mkdir()
    shards = [folder / f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
    torch.save(dict(items[:3]), shards[0])
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(Trap(tmp_path), folder / "training_args.bin")
    assert shards[1].name in run("import", root, folder, fails=True)
    torch.save(dict(items[3:]), shards[1])
    assert "skipped" in run("import", root, folder)
    want = {"model": dict(items), "optimizer": optimizer.state_dict()}
    assert_same(stored(root, *want), want)

    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {items[0][0]: shards[0].name, items[3][0]: shards[1].name}}))
    run("import", root, f"student={index}")
    assert_same(stored(root, "student"), {"student": dict(items)})

    safetensors.torch.save_file({"w": torch.ones(1)}, folder / "model.safetensors")
    assert "name it to import it" in run("import", root, folder)
    run("import", root, folder / "model.safetensors", folder / "optimizer.pt")
    assert_same(stored(root, *want), want | {"model": {"w": torch.ones(1)}})


def test_archives_without_checksums_or_zipped_again_are_read(root, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    state = {"model": {"w": torch.randn(40, 50).T}}
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, folder / "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(state, folder / "x.pt")
    with zipfile.ZipFile(folder / "x.pt") as plain, zipfile.ZipFile(folder / "small.pt", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    for name in ("unchecked.pt", "small.pt"):
        run("import", root, folder / name)
        assert_same(stored(root, "model"), state)
    assert "name the one" in run("import", root, folder, fails=True)


def test_an_export_takes_the_mean_in_another_type(root, tmp_path):
    models = [trained(seed)[0] for seed in range(4)]
    with ckpt.Saver(root) as saver:
        for step, model in enumerate(models):
            model[1].num_batches_tracked += step
            saver.save({"model": model}, step=step)
    ckpt.rollback(root, 3)
    out = tmp_path / "mean.safetensors"
    for average, dtype, numbers in (("last=2", torch.float64, (2, 3)), ([4, "step=0"], torch.half, (1, 4))):
        assert ckpt.Reader(root).export(out, average=average, dtype=dtype, force=True).averaged == numbers
        first, second = (models[number - 1].state_dict() for number in numbers)
        got = safetensors.torch.load_file(out)
        for name, tensor in second.items():
            mean = ((first[name].double() + tensor) / 2).to(dtype)
            assert_same(got[f"model.{name}"], mean if tensor.is_floating_point() else tensor, name)
    with pytest.raises(ckpt.UsageError, match="last=2"):
        ckpt.Reader(root).export(out, average=2)


def test_an_import_records_that_weights_have_diverged(root, tmp_path):
    torch.save({"state_dict": {"w": torch.tensor([1, torch.nan])}}, tmp_path / "x.pt")
    run("import", root, tmp_path / "x.pt")
    assert ckpt.Reader(root).list()[0].diverged
