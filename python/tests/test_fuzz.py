"""Loads of documents that have been changed at random, as another writer might have made them."""

import collections
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import ckpt
from ckpt._engine.load import Candidate

SEEDS = int(os.environ.get("CKPT_FUZZ_SEEDS", "100"))
STRANGERS = [None, True, -1, 2**70, 0.5, "", "x", [], [[]], {}, {"$tuple": 1}, {"$tensor": "none"}]


def new_state(seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=1 / seed)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, seed)
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "arrays": (np.full(2, seed), [torch.randn(2), seed]),
        "values": [bytes(seed), range(seed), {(1, 2): {seed}}, collections.deque([seed], 2), np.int8(seed)],
    }


def describe(state: dict[str, Any]) -> str:
    return repr([value.state_dict() if hasattr(value, "state_dict") else value for value in state.values()])


def places_in(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each container in node with each of its keys, but not the words of a generator."""
    if isinstance(node, dict | list) and len(node) < 100:
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places_in(node[key])


def mutate(document: Any, chance: random.Random) -> Any:
    places = list(places_in(document))
    (container, key), (other, other_key) = chance.sample(places, 2)
    match chance.randrange(3):
        case 0:
            del container[key]
        case 1:
            container[key] = chance.choice(STRANGERS)
        case _:
            container[key] = json.loads(json.dumps(other[other_key]))
    return document


def test_a_changed_document_loads_or_changes_nothing(root: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    chance, values, refused = random.Random(), Candidate.values, 0
    monkeypatch.setattr(Candidate, "values", lambda self, rank: mutate(values(self, rank), chance))
    with ckpt.Saver(root) as saver:
        saver.save(new_state(1), step=1)
        for seed in range(SEEDS):
            chance.seed(seed)
            state = new_state(2)
            before = describe(state)
            try:
                saver.load(state)
            except ckpt.Error:
                refused += 1
                assert describe(state) == before, f"seed {seed}"
    assert 0 < refused < SEEDS
