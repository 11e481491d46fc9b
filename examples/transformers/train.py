"""Trains a tiny GPT-2. Kill it, delete its output folder, and run it again: it resumes from the root.

python examples/transformers/train.py runs/gpt --output runs/gpt-output
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import ckpt.transformers


def counting(size: int) -> list[dict[str, torch.Tensor]]:
    """Returns sequences that count up from a random token."""
    rows = (torch.randint(32, (size, 1)) + torch.arange(8)) % 32
    return [{"input_ids": row, "labels": row} for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--output", required=True)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    set_seed(0)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        save_total_limit=1,
        load_best_model_at_end=True,
        use_cpu=True,
        report_to="none",
    )
    model = GPT2LMHeadModel(config)
    trainer = Trainer(model, arguments, train_dataset=counting(96), eval_dataset=counting(16))

    ckpt.transformers.train(trainer, options.root, keep=ckpt.Keep(last=2))
    print("sum of the weights", sum(float(p.detach().sum()) for p in model.parameters()))
