"""What a run's predictions depend on, as it is stored beside them."""

import importlib.metadata
import os
from dataclasses import asdict
from typing import Any

from .. import __version__, chat
from ..patches.api import find_patch
from ..patches.identity import active_adapter, config_fields
from ..utils.checkpoints import weights_digest
from .evaluation import Evaluation
from .folder import digest

# A checkpoint's generation config may set these, and a penalty on repetition works against copying a key.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


def _method(model: Any) -> dict[str, Any] | None:
    if (patch := find_patch(model)) is None:
        return None
    options = patch.options
    return {
        "pattern": repr(options.pattern),
        "pattern_file": digest(asdict(options.pattern).get("heads")),
        "cache": repr(options.policy),
        "dense_below": options.dense_below,
        "chunk_size": options.chunk_size,
        **({"decode": repr(options.decoding)} if options.decoding.name == "sparse" else {}),  # The others are exact.
    }


def _adapter(model: Any) -> dict[str, Any]:
    """Adapters that add tokens to a prompt change no layer, and are told apart by name."""
    if not getattr(model, "peft_config", None):
        return {}
    name = model.active_adapter if getattr(model, "has_active_enabled_adapter", False) else None
    return {"adapter": [name, active_adapter(model)]}


def settings_of(evaluation: Evaluation, model: Any, tokenizer: Any) -> dict[str, Any]:
    name, generation = model.config.name_or_path, model.generation_config.to_diff_dict()
    generation.pop("transformers_version", None)
    return {
        "model": os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name,
        "weights": weights_digest(model),
        "positions": digest([getattr(model.config, key, None) for key in ("rope_parameters", "sliding_window")]),
        "config": config_fields(model.config.get_text_config()),
        **_adapter(model),
        "dtype": str(model.dtype),
        "method": _method(model),
        "max_seq_length": evaluation.max_seq_length,
        "max_new_tokens": evaluation.max_new_tokens,
        "decoding": {**GREEDY, "stop_ids": chat.stop_ids(model, tokenizer), "generation_config": digest(generation)},
        "chat_turn": [tokenizer.decode(part) for part in chat.user_turn(tokenizer)],
        "synthetic_seed": evaluation.seed if evaluation.synthetic else None,
        # The template of a user's own task is part of each example's digest, so that such tasks can share a folder.
        "templates": {task: text for task, text in evaluation.wording.items() if task not in evaluation.own},
    }


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return {"minference_like": __version__, **libraries}
