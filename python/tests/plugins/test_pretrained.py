"""Exports that from_pretrained opens."""

from functools import partial
from pathlib import Path

import jobs
import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import ckpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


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


def test_a_mean_in_another_type_opens_in_that_type(root: Path, tmp_path: Path) -> None:
    model = make_model().float()
    with ckpt.Saver(root, pretrained=[model]) as saver:
        for step, factor in enumerate((0.5, 3)):  # so the mean is the model as it was made
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter *= factor
            saver.save({"model": model}, step=step)
    ckpt.Reader(root).export(tmp_path / "out", pretrained=True, average="last=2", dtype="bfloat16")
    assert_opens(tmp_path / "out")


LORA = partial(peft.LoraConfig, r=2, target_modules=["c_attn"], fan_in_fan_out=True)
ADAPTERS = {
    "lora": LORA(task_type="CAUSAL_LM"),
    "dora and more": LORA(use_dora=True, bias="all", modules_to_save=["ln_f"]),
    "embedding": LORA(target_modules=["wte"]),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def train(model: torch.nn.Module) -> torch.Tensor:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * torch.randn_like(parameter)
    return answer(model)


def answer(model: torch.nn.Module) -> torch.Tensor:
    return model.eval()(input_ids=torch.tensor([[1, 2, 3]])).logits


@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_opens_in_peft(root: Path, tmp_path: Path, config: peft.PeftConfig) -> None:
    model, out = peft.get_peft_model(make_model().float(), config), tmp_path / "out"
    with ckpt.Saver(root, pretrained=[model]) as saver:
        want = train(model)
        saver.save({"model": model}, step=1)
    exported = ckpt.Reader(root).export(out, pretrained=True, shard_size=1)
    assert sorted(exported.tensors) == sorted(peft.get_peft_model_state_dict(model))
    assert torch.equal(answer(peft.PeftModel.from_pretrained(make_model().float(), out)), want)

    with ckpt.Store(tmp_path / "folders", scratch=tmp_path) as store, store.save(step=1) as folder:
        model.save_pretrained(folder)
    ckpt.Reader(store.root).export(tmp_path / "again", pretrained=True)
    assert torch.equal(answer(peft.PeftModel.from_pretrained(make_model().float(), tmp_path / "again")), want)


@pytest.mark.parametrize("add", [peft.get_peft_model, lambda m, c: peft.inject_adapter_in_model(c, m)])
def test_each_adapter_gets_a_folder(root: Path, tmp_path: Path, add: type) -> None:
    model = add(make_model().float(), LORA())
    wants = {"": train(model)}
    if isinstance(model, peft.PeftModel):
        model.add_adapter("second", LORA(r=1))
        model.set_adapter("second")
        wants["second"] = train(model)
    with ckpt.Saver(root, pretrained=[model]) as saver:
        saver.save({"model": model}, step=1)
    ckpt.Reader(root).export(tmp_path / "out", pretrained=True)
    for name, want in wants.items():
        loaded = peft.PeftModel.from_pretrained(make_model().float(), tmp_path / "out" / name)
        assert torch.equal(answer(loaded), want)


def save_sharded_adapter(root: Path) -> None:
    model = fully_shard(peft.get_peft_model(make_model().float(), LORA(init_lora_weights=False)))
    with ckpt.Saver(root, pretrained=[model]) as saver:
        saver.save({"model": model}, step=1)


def test_the_shards_of_an_adapter_are_joined(root: Path, tmp_path: Path) -> None:
    jobs.succeed(partial(save_sharded_adapter, root), 2)
    ckpt.Reader(root).export(tmp_path / "out", pretrained=True)
    want = answer(peft.get_peft_model(make_model().float(), LORA(init_lora_weights=False)))
    assert torch.equal(answer(peft.PeftModel.from_pretrained(make_model().float(), tmp_path / "out")), want)


def test_an_adapter_that_peft_must_compute_is_refused(root: Path) -> None:
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=2)
    with pytest.raises(ckpt.UsageError, match="prompt_embeddings PEFT computes"):
        ckpt.Saver(root, pretrained=[peft.get_peft_model(make_model(), config)])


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
