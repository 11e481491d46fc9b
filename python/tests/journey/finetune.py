"""Fine-tunes an exported model with LoRA, and exports the adapter: MODEL ROOT ADAPTER."""

import sys

import peft
import torch
import transformers

import ckpt

exported, root, adapter = sys.argv[1:]


def base():
    return transformers.AutoModelForCausalLM.from_pretrained(exported, dtype=torch.float32)


torch.manual_seed(0)
model = peft.get_peft_model(base(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
tokens = torch.randint(512, (4, 16))
before = model(tokens).logits.detach()
with ckpt.Saver(root, incremental=True, pretrained=[model]) as saver:
    for _ in saver.steps({"model": model, "optimizer": optimizer}, 10, every=5):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
ckpt.Reader(root).export(adapter, pretrained=True)
after = peft.PeftModel.from_pretrained(base(), adapter)(tokens).logits
assert torch.equal(after, model(tokens).logits) and not torch.equal(after, before)
