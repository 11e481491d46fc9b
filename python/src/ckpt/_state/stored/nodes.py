"""What the adapters share in making a document."""

from collections.abc import Mapping

from ..encode import FORMAT
from ..modules import KIND as MODULES
from ..object_kind import Surveyed
from ..values import Node, Value, encode_container
from ..wrappers import unwrap

_DDP_PREFIX = "module."


def new_document(state: Node) -> Node:
    empty: Node = {"replicated": [], "objects": {}, "optimizers": {}, "extras": {}, "generators": None}
    return {"format": FORMAT, "state": state} | empty


def dict_node(nodes: Mapping[Value, Node]) -> Node:
    return encode_container({}, dict(nodes))


def without_ddp(keys: dict[Value, Node], path: str, survey: Surveyed) -> dict[Value, Node]:
    """Drops what DDP's own state_dict puts before each key, unless the live module has it too."""
    live = survey.objects.get(path)
    if (
        MODULES.owns(type(live))
        and not hasattr(unwrap(live), "module")
        and all(str(key).startswith(_DDP_PREFIX) for key in keys)
    ):
        return {key.removeprefix(_DDP_PREFIX): node for key, node in keys.items()}
    return keys
