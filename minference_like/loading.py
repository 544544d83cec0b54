"""`load`: a model and its tokenizer, patched, in one call."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .checkpoints import check_weights
from .errors import InputError, MinferenceError
from .kernels import devices
from .legacy import register_legacy_models
from .patches.api import apply, make_options
from .patches.registry import family_of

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


def default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """fp32 on a CPU, where halves are often slower; on a card, the checkpoint's 16-bit type or else bf16."""
    if device.type == "cpu":
        return torch.float32
    return config.dtype if config.dtype in (torch.float16, torch.bfloat16) else torch.bfloat16


def load_stock(name_or_path: str | os.PathLike[str], to_patch: bool = False, **options: Any) -> tuple[Any, Any]:
    name, hub = os.fspath(name_or_path), {key: options[key] for key in _HUB if key in options}
    config, device = load_config(name, **hub), devices.default_device()
    if to_patch:
        family_of(config)
    with _finding("the tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **hub})
    if "torch_dtype" not in options:
        options.setdefault(
            "dtype", default_dtype(config, devices.HOST if options.get("device_map") == "cpu" else device)
        )
    if device.type != "cpu" and not options.keys() & {"tp_plan", "distributed_config"}:
        options.setdefault("device_map", device)
    with _finding("the weights", name):
        model, info = AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **{"trust_remote_code": False, **options}
        )
    check_weights(name, info)
    return model.eval(), tokenizer


def load(name_or_path: str | os.PathLike[str], **options: Any) -> tuple[Any, Any]:
    """Load a model onto the best device and patch it. Returns `(model, tokenizer)`.

    `options` are those of `patch`, and these of `from_pretrained`: dtype, device_map, quantization_config,
    offload_folder, tp_plan, distributed_config, revision, cache_dir, token, local_files_only, subfolder and
    trust_remote_code.
    """
    loading = {key: options.pop(key) for key in _LOADING if key in options}
    checked = make_options(**options)
    model, tokenizer = load_stock(name_or_path, to_patch=True, **loading)
    return apply(model, checked), tokenizer
