"""The files that an exported model needs beside its weights."""

import copy
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._errors import UsageError
from . import modules, wrappers
from .values import Value, encode_bytes

# With it, an export can tell that it has the whole model.
_TENSOR_NAMES_FILE = "ckpt_tensor_names.json"


def pretrained_files(sources: Sequence[Value]) -> dict[str, str]:
    """Returns, by name and in base64, what their save_pretrained would write, less any weights."""
    if not isinstance(sources, list | tuple):
        raise UsageError("pretrained takes a list, such as [model, tokenizer]")
    if not sources:
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source in map(wrappers.unwrap, sources):
            if not hasattr(source, "save_pretrained") or hasattr(source, "peft_config"):
                raise UsageError(
                    f"pretrained takes a Transformers model without adapters, a configuration, "
                    f"a tokenizer or a processor, not this {type(source).__qualname__}"
                )
            if modules.KIND.owns(type(source)):
                _describe_model(source, folder)
            else:
                source.save_pretrained(folder)
        files = (file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): encode_bytes(file.read_bytes()) for file in files}


def _describe_model(model: Value, folder: Path) -> None:
    if (folder / _TENSOR_NAMES_FILE).exists():
        raise UsageError("pretrained takes only one model")
    # The model's own save_pretrained sets these two as well. fully_shard renames the class.
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    names = [wrappers.plain_name(name) for name in model.state_dict() if not name.endswith("_extra_state")]
    (folder / _TENSOR_NAMES_FILE).write_text(json.dumps(names))
