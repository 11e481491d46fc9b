"""A trainer keeps its best two checkpoints by a score that another process adds.

python examples/evaluator/main.py train runs/lm &
python examples/evaluator/main.py evaluate runs/lm
python examples/evaluator/main.py export runs/lm --out best
"""

import argparse
import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ckpt

WORDS = 16
BEST_BY = "held_out_loss:min"


def counting(rows: int, seed: int) -> torch.Tensor:
    """Returns sequences that count up. Some words are wrong, so a model can learn them too well."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(WORDS, (rows, 8), generator=generator)
    is_wrong = torch.rand(rows, 8, generator=generator) < 0.2
    return torch.where(is_wrong, noise, (noise[:, :1] + torch.arange(8)) % WORDS)


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "gpt2", vocab_size=WORDS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config)
    return model


def make_tokenizer() -> object:
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)  # type: ignore[no-untyped-call]


@torch.no_grad()
def held_out_loss(model: torch.nn.Module) -> float:
    rows = counting(256, seed=2)
    return float(model.eval()(rows, labels=rows).loss)


def train(root: str, total: int) -> None:
    model, rows = make_model(), counting(32, seed=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    # The evaluator may fall eight checkpoints behind before one is pruned without a score.
    keep = ckpt.Keep(best=2, best_by=BEST_BY, unscored=8)
    with ckpt.Saver(root, keep=keep, pretrained=[model, make_tokenizer()]) as saver:
        for _ in saver.steps({"model": model, "optimizer": optimizer}, total, every=20):
            optimizer.zero_grad()
            model(rows, labels=rows).loss.backward()
            optimizer.step()


def evaluate(root: str, total: int) -> None:
    model, reader = make_model(), ckpt.Reader(root)
    for checkpoint in reader.watch(timeout=600):
        try:
            reader.load({"model": model}, number=checkpoint.number)
            loss = held_out_loss(model)
            print(json.dumps({"step": checkpoint.step, "loss": loss}), flush=True)
            reader.annotate(checkpoint.number, metrics={"held_out_loss": loss})
        except ckpt.NoCheckpointError:
            pass  # a prune came first, or has already acted on a poor score
        if checkpoint.step >= total:
            return
    raise SystemExit("the trainer has saved nothing for ten minutes")


def export(root: str, out: str) -> None:
    best = ckpt.Reader(root).export(out, number=f"best={BEST_BY}", pretrained=True)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    prompt = tokenizer("3 4 5", return_tensors="pt").input_ids
    next_word = tokenizer.decode(model(prompt).logits[0, -1].argmax())
    print(json.dumps({"step": best.step, "loss": held_out_loss(model), "after 3 4 5": next_word}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["train", "evaluate", "export"])
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--out", default="best")
    options = parser.parse_args()
    if options.role == "train":
        train(options.root, options.steps)
    elif options.role == "evaluate":
        evaluate(options.root, options.steps)
    else:
        export(options.root, options.out)
