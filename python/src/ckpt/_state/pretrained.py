"""The files that an exported model needs beside its weights."""

import copy
import importlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._arrays.lookup import derives_from
from .._errors import UsageError
from . import modules, wrappers
from .values import Value, encode_bytes

# With it, an export can tell that it has the whole model.
_TENSOR_NAMES_FILE = "ckpt_tensor_names.json"
# For each adapter's file of weights, PEFT's name of each tensor and the model's.
_ADAPTER_NAMES_FILE = "ckpt_adapter_names.json"


def pretrained_files(sources: Sequence[Value]) -> dict[str, str]:
    """Returns, by name and in base64, what their save_pretrained would write, less any weights."""
    if not isinstance(sources, list | tuple):
        raise UsageError("pretrained takes a list, such as [model, tokenizer]")
    if not sources:
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source in map(wrappers.unwrap, sources):
            if not hasattr(source, "save_pretrained"):
                raise UsageError(
                    f"pretrained takes a model of Transformers or PEFT, a configuration, "
                    f"a tokenizer or a processor, not this {type(source).__qualname__}"
                )
            if not modules.KIND.owns(type(source)):
                source.save_pretrained(folder)
            elif (folder / _TENSOR_NAMES_FILE).exists() or (folder / _ADAPTER_NAMES_FILE).exists():
                raise UsageError("pretrained takes only one model")
            elif _has_adapters(source):
                _describe_adapters(source, folder)
            else:
                _describe_model(source, folder)
        files = (file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): encode_bytes(file.read_bytes()) for file in files}


def _describe_model(model: Value, folder: Path) -> None:
    # The model's own save_pretrained sets these two as well. fully_shard renames the class.
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    names = [wrappers.plain_name(name) for name in model.state_dict() if not name.endswith("_extra_state")]
    (folder / _TENSOR_NAMES_FILE).write_text(json.dumps(names))


def _has_adapters(model: Value) -> bool:
    """merge_and_unload takes out the adapters, and may leave their configuration behind."""
    if not getattr(model, "peft_config", None):
        return False
    return _is_peft_model(model) or any(
        derives_from(type(module), "peft.tuners.tuners_utils", "BaseTunerLayer") for module in model.modules()
    )


def _is_peft_model(model: Value) -> bool:
    return derives_from(type(model), "peft", "PeftModel")


def _describe_adapters(model: Value, folder: Path) -> None:
    """Lays them out as PEFT does: a lone or default adapter at the top, and the others in subfolders."""
    is_peft_model = _is_peft_model(model)
    base = model.get_base_model() if is_peft_model else model
    state, files = model.state_dict(), {}
    for adapter, live_config in model.peft_config.items():
        place = Path("" if adapter == "default" or len(model.peft_config) == 1 else adapter)
        config = copy.deepcopy(live_config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None)
        # Without a task, AutoPeftModel finds the base's class by this.
        cls = next(cls for cls in type(base).__mro__ if not cls.__name__.startswith("FSDP"))
        mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        config.save_pretrained(str(folder / place), auto_mapping_dict=None if config.task_type else mapping)
        prefix = "" if is_peft_model else "base_model.model."
        names = {prefix + key: name for key, name in _adapter_names(model, adapter, state).items()}
        files[(place / "adapter_model.safetensors").as_posix()] = names
    (folder / _ADAPTER_NAMES_FILE).write_text(json.dumps(files))


def _adapter_names(model: Value, adapter: str, state: dict[str, Value]) -> dict[str, str]:
    """Lets PEFT choose and rename the tensors, and finds each in the state again."""
    state = {wrappers.plain_name(name): tensor for name, tensor in state.items()}
    name_of = {id(tensor): name for name, tensor in state.items()}
    chosen = importlib.import_module("peft").get_peft_model_state_dict(model, state, adapter)
    # PEFT computes a prompt from its encoder. Without a projection, that gives the embedding.
    embedding = f"prompt_encoder.{adapter}.embedding.weight"
    if embedding in state and sum(name.startswith(f"prompt_encoder.{adapter}.") for name in state) == 1:
        name_of[id(chosen["prompt_embeddings"])] = embedding
    for key, tensor in chosen.items():
        if id(tensor) not in name_of:
            raise UsageError(
                f"pretrained takes no adapter whose {key} PEFT computes when it saves, as for {adapter!r}; "
                "load the checkpoint, and call save_pretrained"
            )
    return {key: name_of[id(tensor)] for key, tensor in chosen.items()}
