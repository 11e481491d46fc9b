"""Exports that from_pretrained opens."""

from functools import partial
from pathlib import Path

import jobs
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import ckpt


def make_model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).to(torch.bfloat16)


def assert_opens(folder: Path) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), make_model().state_dict(), rtol=0, atol=0)


def save(root: Path, wrap: type) -> None:
    model = wrap(make_model())
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with ckpt.Saver(root, pretrained=[model], incremental=True) as saver:
        saver.save(state, step=1)
        saver.save(state, step=2, background=True)
        assert saver.load(state).step == 2


@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
def test_the_shares_of_ranks_become_shards_with_an_index(root: Path, tmp_path: Path, wrap: type) -> None:
    jobs.succeed(partial(save, root, wrap), 2)
    ckpt.Reader(root).export(tmp_path / "out", pretrained=True, shard_size="4KB")
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert_opens(tmp_path / "out")


def test_a_model_under_another_key_must_be_named(root: Path, tmp_path: Path) -> None:
    model, reader = make_model(), ckpt.Reader(root)
    with ckpt.Saver(root, pretrained=[model]) as saver:
        saver.save({"nets": {"student": model}, "body": model.transformer}, step=1)
    for wrong in (None, "body"):
        with pytest.raises(ckpt.Error):
            reader.export(tmp_path / "out", pretrained=True, model=wrong)
        assert not (tmp_path / "out").exists()
    reader.export(tmp_path / "out", pretrained=True, model="nets.student")
    assert_opens(tmp_path / "out")
    assert reader.export(tmp_path / "one.safetensors").tensors


def test_what_has_no_configuration_is_refused_before_the_root_is_opened(root: Path) -> None:
    model = make_model()
    for pretrained in (model, [torch.nn.Linear(1, 1)], [model, model]):
        with pytest.raises(ckpt.UsageError, match="pretrained takes"):
            ckpt.Saver(root, pretrained=pretrained)
    assert not root.exists()


def test_a_model_on_the_meta_device_gets_its_rotary_table_and_new_words(root):
    def llama(words):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=words, tie_word_embeddings=True, **sizes))

    old, tokens = llama(16), torch.arange(9)[None]
    with ckpt.Saver(root) as saver:
        saver.save({"model": old}, step=1)
    with torch.device("meta"):
        new = llama(20)
    ckpt.Reader(root).load({"model": new}, resize=True)
    torch.testing.assert_close(dict(new.named_buffers()), dict(old.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(new(tokens).logits[..., :16], old(tokens).logits)
    assert new.lm_head.weight is new.model.embed_tokens.weight
    assert 0 < new.lm_head.weight[16:].abs().max() < 10 * new.config.initializer_range
