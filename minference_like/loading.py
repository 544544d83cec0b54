"""`load`: a model and its tokenizer, patched, in one call."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from .compat.legacy import register_legacy_models
from .errors import InputError, MinferenceError, UnsupportedModelError
from .kernels import devices
from .patches.api import apply, make_options
from .patches.inspection import inspect_model
from .utils.checkpoints import check_weights

_HUB = ("revision", "cache_dir", "token", "local_files_only", "subfolder", "trust_remote_code")
_LOADING = (
    *_HUB,
    "dtype",
    "torch_dtype",
    "device_map",
    "quantization_config",
    "offload_folder",
    "tp_plan",
    "distributed_config",
)


@contextlib.contextmanager
def _finding(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except MinferenceError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().split("\n")[0][:300]
        raise InputError(
            f"Cannot load {what} of {name!r}: {cause} Give a folder saved with "
            "save_pretrained, or the id of a model on "
            "the Hugging Face Hub that you can reach."
        ) from error


def load_config(name_or_path: str | os.PathLike[str], **hub: Any) -> Any:
    name = os.fspath(name_or_path)
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(
            f"There is no model at {name!r}. Give an existing folder, or a Hugging Face Hub id such as 'org/model'."
        )
    register_legacy_models()
    with _finding("the config", name):
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **hub})


def auto_class(config: Any) -> Any:
    """Some vision-language models, such as Mistral 3, are not listed as causal language models."""
    only_with_images = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if only_with_images else AutoModelForCausalLM


def meta_model(config: Any, **options: Any) -> Any:
    """A model with the shapes of its weights alone. `options` go to `from_config`."""
    config = copy.deepcopy(config)
    config._attn_implementation = None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and auto_class(config) is AutoModelForCausalLM:
        raise UnsupportedModelError(
            f"Transformers has no causal language model of type {config.model_type!r}. Give the name or config of one."
        )
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False, **options)


def default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """fp32 on a CPU, where halves are often slower; on a GPU, the checkpoint's 16-bit type or else bf16."""
    if device.type == "cpu":
        return torch.float32
    return config.dtype if config.dtype in (torch.float16, torch.bfloat16) else torch.bfloat16


def load_stock(name_or_path: str | os.PathLike[str], to_patch: bool = False, **options: Any) -> tuple[Any, Any]:
    name, hub = os.fspath(name_or_path), {key: options[key] for key in _HUB if key in options}
    config, device = load_config(name, **hub), devices.default_device()
    if to_patch and not hub.get("trust_remote_code"):  # Refuse what we can before any weights are fetched.
        inspect_model(meta_model(config))
    with _finding("the tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **hub})
    if "torch_dtype" not in options:
        options.setdefault(
            "dtype", default_dtype(config, devices.HOST if options.get("device_map") == "cpu" else device)
        )
    if device.type != "cpu" and not options.keys() & {"tp_plan", "distributed_config"}:
        options.setdefault("device_map", device)
    with _finding("the weights", name):
        model, info = auto_class(config).from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **{"trust_remote_code": False, **options}
        )
    check_weights(name, info)
    return model.eval(), tokenizer


def load(name_or_path: str | os.PathLike[str], **options: Any) -> tuple[Any, Any]:
    """Load a model onto the best device and patch it. Returns `(model, tokenizer)`.

    Args:
        name_or_path: A folder that `save_pretrained` wrote, or a Hub id.
        options: Those of `patch`, and these of `from_pretrained`: dtype, device_map, quantization_config,
            offload_folder, tp_plan, distributed_config, revision, cache_dir, token, local_files_only, subfolder and
            trust_remote_code.

    Example:
        >>> model, tokenizer = ml.load("HuggingFaceTB/SmolLM2-135M-Instruct", kv="int8")
    """
    loading = {key: options.pop(key) for key in _LOADING if key in options}
    checked = make_options(**options)
    model, tokenizer = load_stock(name_or_path, to_patch=True, **loading)
    return apply(model, checked), tokenizer
