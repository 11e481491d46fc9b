"""What a save has stored, path by path."""

import json
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from .._arrays.memory import Memory
from .._arrays.registry import kind_of_tag
from .._engine.session import Encoded
from .._state.values import Node, Value, child_path, children_of, tag_of
from . import items
from .items import Item, Items

# These say how a run came to its state, so a resumed one may rightly differ in them. Their effects may not.
_BOOKKEEPING = re.compile(
    r"^(rank-\d+/)?(gradients|loops|ckpt_position)\.|(_runtime|_per_second|time_elapsed\.\w+)$"
    r"|^training_args\.bin|^ckpt_rank_\d+\.pt\.position\."
    r"|^trainer_state\.json\.(best_model_checkpoint|stateful_callbacks)"
)
_GENERATORS = re.compile(r"^generators\.|^rng_state")
_PLACE_IN_DATA = re.compile(r"\.(epoch|batches|fingerprint)$")  # of a Batches


def of_state(encoded: Encoded, memory: Memory) -> Items:
    document, blocks = json.loads(encoded.values), encoded.blocks
    document = document.get("values", document)  # where DCP's plug-in has it
    tensors: dict[str, str] = {}
    for name, position, view in zip(blocks.names, blocks.positions, blocks.views, strict=True):
        digest = items.of_bytes(memory.bytes_at(position, view.form.size))
        tensors[name] = items.of_text(tensors[name] + digest) if name in tensors else digest
    # By path where there is one, since equal tensors may be stored once in one run and twice in another.
    digests, named = {}, set()
    for path, node in _leaves(document["state"], ""):
        kind = kind_of_tag(tag_of(node))
        if kind is None:
            digests[path] = items.of_text(json.dumps(node))
        elif node[kind.tag] in tensors:  # else another rank has written it
            digests[path] = tensors[node[kind.tag]]
            named.add(node[kind.tag])
    digests |= {re.sub(r"^rank-\d+/", "", name): tensors[name] for name in tensors.keys() - named}
    digests |= {f"generators.{name}": items.of_value(state) for name, state in document["generators"].items()}
    return _sorted(digests, tuple(f"{path}." for path in document.get("loaders", ())))


def of_folder(folder: str | os.PathLike[str]) -> Items:
    digests: dict[str, str] = {}
    for file in sorted(Path(folder).rglob("*")):
        if file.is_file():
            digests |= _flatten_file(file, file.relative_to(folder).as_posix())
    return _sorted(digests, ())


def _sorted(digests: dict[str, str], loaders: tuple[str, ...]) -> Items:
    def sort_of(path: str) -> str:
        if _GENERATORS.search(path):
            return "generator"
        is_inside_loader = path.startswith(loaders) and not _PLACE_IN_DATA.search(path)
        return "bookkeeping" if is_inside_loader or _BOOKKEEPING.search(path) else "state"

    return {path: Item(sort=sort_of(path), digest=digest, type="") for path, digest in digests.items()}


def _leaves(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    children = children_of(node)
    if children is None or _is_long_and_flat(children):
        yield path, node
        return
    for key, child in children.items():
        yield from _leaves(child, child_path(path, key))


def _is_long_and_flat(children: dict[Value, Value]) -> bool:
    return len(children) > 16 and all(isinstance(child, int | float) for child in children.values())


def _flatten_file(file: Path, path: str) -> dict[str, str]:
    """Looks inside the formats whose bytes, as a whole, would say little or differ every time."""
    if file.suffix == ".safetensors":
        return dict(_flatten_safetensors(file, path))
    if file.suffix == ".json":
        return dict(_flatten_value(json.loads(file.read_bytes()), path))
    if file.suffix in (".pt", ".pth", ".ckpt") and "torch" in sys.modules:
        # The trainer itself has just written it.
        return dict(_flatten_value(sys.modules["torch"].load(file, "cpu", weights_only=False), path))
    return {path: items.of_bytes(file.read_bytes())}


def _flatten_safetensors(file: Path, path: str) -> Iterator[tuple[str, str]]:
    with file.open("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        for name, entry in json.loads(stream.read(size)).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                stream.seek(8 + size + start)
                yield f"{path}.{name}", items.of_bytes(stream.read(end - start))


def _flatten_value(value: Value, path: str) -> Iterator[tuple[str, str]]:
    children = (
        value
        if isinstance(value, dict)
        else dict(enumerate(value))
        if isinstance(value, list | tuple)
        else None
    )
    if children is None or _is_long_and_flat(children):
        yield path, items.of_value(value)
        return
    for key, child in children.items():
        yield from _flatten_value(child, child_path(path, key))
