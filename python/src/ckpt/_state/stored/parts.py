"""A checkpoint that holds no Python state: Go's parts, an import, or a committed folder.

Each part is a key. So is each folder, each model in safetensors and each JSON file of a
committed folder, under its name without the extension.
"""

import functools
import importlib.util
import json
import posixpath
import re
from collections.abc import Callable, Iterator

from ..._engine.load import Candidate
from ..._errors import IncompatibleError
from ..._types import Message
from ..object_kind import Surveyed
from ..values import Node, Value, child_path, encode_scalar
from .nodes import dict_node, new_document, without_ddp

# The part in which `ckpt commit` stores a folder. Its files lie at the top of the tree.
_FOLDER = "files"
# Each captures what comes before and after the words that say what the file is.
_INDEX = re.compile(r"(.*)\.(?:safetensors\.index|index\.safetensors)(\.[^./]+)?\.json", re.IGNORECASE)
_WEIGHTS = re.compile(r"(.*?)(?:-\d{5}-of-(?P<count>\d{5,6}))?(\.[^./]+)??\.safetensors", re.IGNORECASE)

# Stands for a file that was not read, or could not be. No load takes it for a value.
_UNREAD = {"$unreadable_file": None}

# Given a path, it makes the node there. That may read a file, or fail.
_Maker = Callable[[str], Node]
_Folder = dict[str, "_Maker | _Folder"]


class Parts:
    """Only the files on the way to a wanted path, or below one, are fetched and must be sound."""

    def __init__(self, candidate: Candidate, survey: Surveyed, wanted: list[str]) -> None:
        self._candidate, self._survey = candidate, survey
        self._wanted = [f"{path}." for path in wanted if path]
        self._parts = candidate.parts()
        self._tag = "$tensor" if importlib.util.find_spec("torch") else "$array"
        self._parsed: dict[int, Node] = {}

    def document(self, rank: int) -> Node:
        """Of a file that several ranks saved, a rank sees its own, or else the lowest rank's."""
        top: _Folder = {}
        passed_over: list[str] = []
        for part in self._parts:
            stored = sorted(part.get("files", ()), key=lambda file: (file["rank"] == rank, -file["rank"]))
            files = {file["name"]: file for file in stored}
            if part["kind"] == "tensors":
                top[part["name"]] = functools.partial(self._tensors, dict(_names_in(part)))
            elif part["kind"] in ("json", "binary") and len(files) == 1:
                read = self._json if part["kind"] == "json" else self._bytes
                top[part["name"]] = functools.partial(read, *files.values())
            elif part["kind"] == "directory":
                passed_over += self._add_folder(top, "" if part["name"] == _FOLDER else part["name"], files)
            else:
                passed_over.append(f"{part['name']} (a {part['kind']})")
        if not top:
            raise IncompatibleError(f"it holds no tensors or values{describe_passed_over(passed_over)}")
        return new_document(self._make(top, "")) | {"passed_over": passed_over}

    def _make(self, item: "_Maker | _Folder", path: str) -> Node:
        if isinstance(item, dict):
            return dict_node({key: self._make(inner, child_path(path, key)) for key, inner in item.items()})
        try:
            return item(path)
        except IncompatibleError:
            if self._is_wanted(path):
                raise
            return _UNREAD

    def _is_wanted(self, path: str) -> bool:
        here = f"{path}."
        return not self._wanted or any(here.startswith(x) or x.startswith(here) for x in self._wanted)

    def _add_folder(self, top: _Folder, prefix: str, files: dict[str, Message]) -> list[str]:
        """Returns the files that it has no place for."""
        makers: dict[str, _Maker] = {}
        models: dict[str, list[Message]] = {}
        indexes: dict[str, Message] = {}
        others = []
        for name, file in sorted(files.items()):
            if match := _INDEX.fullmatch(name):
                indexes[match[1] + (match[2] or "")] = file
            elif match := _WEIGHTS.fullmatch(name):
                models.setdefault(match[1] + (match[3] or ""), []).append(file)
            else:
                others.append(name)
        for stem in sorted(models.keys() | indexes.keys()):
            makers[stem] = functools.partial(self._model, files, models.get(stem, []), indexes.get(stem))
        for name in [name for name in others if name.endswith(".json")]:
            stem = name.removesuffix(".json")
            makers[name if stem in makers else stem] = functools.partial(self._json, files[name])
            others.remove(name)
        # The deepest first, so that a folder keeps its name from a file that has the same.
        for name in sorted(makers, key=lambda name: -name.count("/")):
            *folders, key = posixpath.join(prefix, name).split("/")
            folder: Value = top
            for step in folders:
                folder = folder.setdefault(step, {})
            if key in folder:
                others.append(name)
            else:
                folder[key] = makers[name]
        return others

    def _model(self, files: dict[str, Message], own: list[Message], index: Message | None, path: str) -> Node:
        """As from_pretrained does, it takes one whole file before an index, and an index before shards."""
        counts = [_shard_count(file) for file in own]
        if None in counts:
            return self._tensors(dict(_names_in(own[counts.index(None)])), path)
        if index:
            return self._tensors(self._indexed(files, index), path)
        names = [pair for file in own for pair in _names_in(file)]
        if set(counts) != {len(own)} or len(dict(names)) < len(names):
            raise IncompatibleError(f"{own[0]['name']} and the shards beside it are not one whole model")
        return self._tensors(dict(names), path)

    def _indexed(self, files: dict[str, Message], index: Message) -> dict[str, str]:
        listed = self._parse(index)
        shard_of = listed.get("weight_map") if isinstance(listed, dict) else None
        if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
            raise IncompatibleError(f"{index['name']} has no weight_map")
        shards = {}
        for shard in set(shard_of.values()):
            file = files.get(posixpath.normpath(posixpath.join(posixpath.dirname(index["name"]), shard)))
            shards[shard] = dict(_names_in(file)) if file else {}
        for name, shard in shard_of.items():
            if name not in shards[shard]:
                raise IncompatibleError(f"{index['name']} puts {name} in {shard}, and it is not there")
        return {name: shards[shard][name] for name, shard in shard_of.items()}

    def _tensors(self, names: dict[str, str], path: str) -> Node:
        return dict_node(without_ddp({key: {self._tag: names[key]} for key in names}, path, self._survey))

    def _bytes(self, file: Message, path: str) -> Node:
        if not self._is_wanted(path):
            return _UNREAD
        return encode_scalar(self._candidate.file(file))

    def _json(self, file: Message, path: str) -> Node:
        if not self._is_wanted(path):
            return _UNREAD
        if file["id"] not in self._parsed:
            self._parsed[file["id"]] = _as_node(self._parse(file))
        return self._parsed[file["id"]]

    def _parse(self, file: Message) -> Value:
        try:
            return json.loads(self._candidate.file(file))
        except (ValueError, RecursionError) as error:
            raise IncompatibleError(f"{file['name']} is not JSON: {error}") from None


def _shard_count(file: Message) -> int | None:
    match = _WEIGHTS.fullmatch(file["name"])
    return int(match["count"]) if match and match["count"] else None


def _names_in(holder: Message) -> Iterator[tuple[str, str]]:
    """Yields the name of each tensor of a part or a file, and its name in the catalog."""
    if "problem" in holder:
        raise IncompatibleError(holder["problem"])
    for name in holder.get("tensors", ()):
        yield name, holder["prefix"] + name


def _as_node(value: Value) -> Node:
    if isinstance(value, dict):
        return dict_node({key: _as_node(item) for key, item in value.items()})
    return list(map(_as_node, value)) if isinstance(value, list) else encode_scalar(value)


def describe_passed_over(names: list[str]) -> str:
    """Returns the end of a sentence."""
    return f". No path leads into {some(names)}, which restore_to writes as files" if names else ""


def some(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
