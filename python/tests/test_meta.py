"""Loads into a model that was built on the meta device."""

from collections import OrderedDict

import pytest
import torch
from rig import flip_last_byte
from runs import assert_same
from test_bending import ALL, load, net, saved, train, trainer
from torch import nn

import ckpt


@pytest.fixture(autouse=True)
def garbage_shows():
    """PyTorch then fills new memory with NaN, or with the largest whole number."""
    torch._C._set_deterministic_algorithms(True)  # the public call imports the compiler
    yield
    torch._C._set_deterministic_algorithms(False)


def on_meta(build, *args, **options):
    with torch.device("meta"):
        return build(*args, **options)


def is_all_meta(model):
    return all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2))
        self.register_buffer("angles", torch.arange(3.0), persistent=False)
        self.register_buffer("positions", torch.arange(3), persistent=False)
        self.mask = torch.ones(2, dtype=torch.bool)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_training_goes_on_exactly_with_tied_weights_and_an_optimizer(root, kind):
    def build():
        model = net()
        model.head.weight = model.embed.weight
        model.body[0].bias.requires_grad_(False)
        return trainer(model, kind)

    old, new, seen = saved(root, build()), on_meta(build), []
    new["model"].head.bias.register_hook(seen.append)
    new["model"].head.bias.note = "kept"
    with ckpt.Saver(root) as saver:
        for _ in saver.steps(new, 4):
            train(**new, steps=1)
    train(**old)
    assert_same(new["model"].state_dict(), old["model"].state_dict())
    assert new["model"].head.weight is new["model"].embed.weight
    assert (len(seen), new["model"].head.bias.note) == (2, "kept")


def test_recurrent_layers_loose_tensors_and_shared_memory(root):
    def build():
        rnn, flat, scale = nn.LSTM(2, 2), torch.rand(4), torch.rand(1, requires_grad=True)
        return {"rnn": rnn, "flat": flat, "half": flat[2:], "own": torch.optim.SGD([scale])}

    old, new = saved(root, build()), on_meta(build)
    on_meta(load, root, new)
    assert_same(new["rnn"](torch.ones(3, 2))[0], old["rnn"](torch.ones(3, 2))[0])
    assert_same(new["own"].param_groups[0]["params"], old["own"].param_groups[0]["params"])
    assert torch.equal(new["flat"], old["flat"]) and new["half"].data_ptr() == new["flat"][2:].data_ptr()


def test_new_layers_and_rows_get_the_models_own_first_values(root):
    class Model(nn.Sequential):
        def _init_weights(self, layer):
            if isinstance(layer, nn.Embedding):
                nn.init.constant_(layer.weight, 3)

    old = saved(root, {"model": net()})["model"]
    new = on_meta(lambda: Model(OrderedDict(net(3, 12).named_children(), norm=nn.BatchNorm1d(2))).bfloat16())
    load(root, {"model": new}, **ALL)
    assert_same(new.embed.weight.data, torch.cat([old.embed.weight.data, torch.full((2, 4), 3)]).bfloat16())
    assert torch.equal(new.head.bias[:10], old.head.bias.bfloat16())
    for values in (new.head.weight[10:], new.body[2].weight):
        assert 0 < values.abs().max() <= 0.5
    assert (new.norm.running_var.tolist(), new.norm.num_batches_tracked) == ([1, 1], 0)


def test_what_no_checkpoint_holds_is_made_or_refused_by_name(root):
    class Half(Table):
        def reset_parameters(self):
            self.angles[:2], self.positions[:2], self.mask[0] = 1, 1, False

    class Whole(Table):
        def reset_parameters(self):
            self.weight.zero_()
            self.angles, self.mask = torch.arange(3.0), torch.ones(2, dtype=torch.bool)
            self.positions.copy_(torch.arange(3))

    old = saved(root, {"model": Table(), "loose": torch.ones(2)})["model"]
    for cls in (Table, Half):
        state = {"model": on_meta(cls), "loose": torch.empty(3, device="meta")}
        with pytest.raises(ckpt.IncompatibleError) as failed:
            load(root, state, resize=True)
        named = {line.split()[0] for line in str(failed.value).splitlines() if "on the meta device" in line}
        assert named == {"model.angles", "model.positions", "model.mask", "loose"}
        assert is_all_meta(state["model"]) and state["model"].mask.is_meta and state["loose"].is_meta
    new = on_meta(Whole)
    load(root, {"model": new})
    assert_same([*new.parameters(), *new.buffers(), new.mask], [*old.parameters(), *old.buffers(), old.mask])


def test_what_would_stay_without_data_is_refused(root):
    saved(root, {"lazy": nn.Linear(2, 2), "offloaded": nn.Linear(2, 2)})
    state = {"lazy": nn.LazyLinear(2, device="meta"), "offloaded": nn.Linear(2, 2, device="meta")}
    state["offloaded"]._hf_hook = object()
    with pytest.raises(
        ckpt.IncompatibleError, match=r"(?s)lazy.weight is a Unini.*offloaded.weight is offloaded"
    ):
        load(root, state)


def test_it_stays_on_the_meta_device_until_a_checkpoint_verifies(root):
    model = on_meta(net)
    with ckpt.Saver(root) as saver:
        assert saver.load({"model": model}) is None and is_all_meta(model)
    old = saved(root, {"model": net()})["model"]
    saved(root, {"model": net()})
    newest = ckpt.Reader(root).list()[-1].number
    flip_last_byte(root, newest)
    with pytest.raises(ckpt.CorruptError):
        load(root, {"model": model}, number=newest)
    assert is_all_meta(model)
    load(root, {"model": model})
    assert_same(model.state_dict(), old.state_dict())


def test_a_constant_in_a_list_is_not_left_on_the_meta_device(root):
    with ckpt.Saver(root) as saver:
        saver.save({"model": nn.Linear(2, 2)}, step=1)
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.tables = {"small": [torch.ones(2)]}
    with pytest.raises(ckpt.IncompatibleError, match=r"model\.tables\.small\.0 is on the meta device"):
        ckpt.Reader(root).load({"model": model})
    assert model.weight.is_meta
