"""What shaped a document's cache, and must be the same for that cache to be of use. Saved documents hold it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .. import chat
from ..caches import CACHES
from ..patterns import PATTERNS, Dense
from ..utils.checkpoints import row_sums, weights_digest
from .inspection import layer_config
from .spec import ModelSpec
from .state import Options, Patch

_PROBE = "A probe of the tokenizer: 12345, naïve, 你好.\n"
_FIRST_SETTINGS = (
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "dual_chunk_attention_config",
    "seq_length",
)
# Fields of a config that are known to change what a layer computes without changing a weight.
_SETTINGS = re.compile(
    "norm|_eps|_act$|activation|multiplier|scal(e|ar|ing_factor)|softcap|clip|limit|temperature|rotary|interleave|"
    "no_rope|experts_per|top_?k|n_group|position_embedding_type|use_dynamic_ntk|use_logn"
)
# Those that are known not to. Any other may, and counts if it is a switch, a number or a name.
_HARMLESS = re.compile(
    "^_|version|dtype|use_cache|_token_(id|index)|vocab_size|^output_|return_dict|dropout|pdrop|init(ializer)?_|loss|"
    "tie_word|max_position_embeddings|problem_type|chunk_size_feed_forward|flash|implementation|checkpointing"
)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _as_stored(value: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(value))  # type: ignore[no-any-return]


def _structure(spec: ModelSpec, tokenizer: Any) -> dict[str, Any]:
    config, first = spec.config, layer_config(spec.config, 0)
    rope = {"partial_rotary_factor": 1.0, **(getattr(config, "rope_parameters", None) or {})}
    return {
        "architecture": config.model_type,
        "dtype": str(spec.decoder.dtype),
        "settings": [[getattr(first, name, None) for name in _FIRST_SETTINGS], [x.window for x in spec.layers]],
        "positions": {name: value for name, value in rope.items() if value is not None and name != "type"},
        "tokenizer": chat.encode(tokenizer, _PROBE),
    }


def identity_of_format_1(spec: ModelSpec, tokenizer: Any) -> dict[str, Any]:
    return _as_stored({**_structure(spec, tokenizer), "weights": weights_digest(spec.decoder)})


def _own_weights(module: nn.Module) -> Iterator[Tensor]:
    hook = getattr(module, "_hf_hook", None)
    for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if name not in module._non_persistent_buffers_set:
            yield hook.weights_map[name] if x.is_meta and hook else x  # accelerate keeps offloaded weights aside.


def _weights(module: Any, ids: Tensor, tables: set[nn.Module], adapters: list[Any]) -> Iterator[Tensor]:
    """Those of the base model that the tokens `ids` meet. What PEFT's active adapters add goes into `adapters`."""
    base = module._modules.get("base_layer") or module._modules.get("original_module")
    if base is None or not hasattr(module, "adapter_layer_names"):
        for x in _own_weights(module):
            is_table = isinstance(module, nn.Embedding) and x.dim() == 2 and type(x.data) is Tensor and not x.is_meta
            yield x[ids.to(x.device)] if is_table and module in tables and ids[-1] < len(x) else x
        for child in module.children():
            yield from _weights(child, ids, tables, adapters)
        return
    yield from _weights(base, ids, tables, adapters)
    merged = getattr(module, "merged", False)
    adapters += ["unmerged by the next call"] * (merged and module.disable_adapters)
    for name in () if module.disable_adapters or merged else module.active_adapters:
        groups = (attrgetter(group)(module) for group in module.adapter_layer_names)
        parts = [group[name] for group in groups if name in group]
        tensors = [x for part in parts for x in (part.parameters() if isinstance(part, nn.Module) else [part])]
        adapters += [[row_sums(tensors), getattr(module, "scaling", {}).get(name)]] * bool(tensors)


def active_adapter(model: nn.Module) -> str | None:
    """A digest of what PEFT's active adapters add to the layers."""
    adapters: list[Any] = []
    for _ in _weights(model, torch.zeros(1), set(), adapters):
        pass
    return _digest(adapters) if adapters else None


def config_fields(config: Any) -> dict[str, Any]:
    """Those that may change what the layers compute."""

    def counts(name: str, value: Any) -> bool:
        if _SETTINGS.search(name):
            return not isinstance(value, dict)
        return isinstance(value, int | float | str) and not _HARMLESS.search(name)

    fields = config.to_dict()
    if (fields.get("rope_parameters") or {}).get("rope_type") in ("dynamic", "yarn", "longrope"):
        fields["rotary_window"] = fields.get("max_position_embeddings")
    return _as_stored({name: value for name, value in fields.items() if counts(name, value)})


def encoding_of(tokenizer: Any, text: str) -> str:
    """A digest of the text's token ids. An added token or another merge changes them, and no name of a token."""
    return _digest(chat.encode(tokenizer, text))


def identity(spec: ModelSpec, tokenizer: Any, ids: Tensor) -> dict[str, Any]:
    """For a cache of the tokens `ids`."""
    adapters: list[Any] = []
    used = ids.unique()
    found = {
        **_structure(spec, tokenizer),
        "weights": row_sums(_weights(spec.decoder, used, set(spec.embedding.modules()), adapters)),
        "active adapter": _digest(adapters) if adapters else None,
        "vocabulary": _digest(tokenizer.convert_ids_to_tokens(used.tolist())),
        "config": config_fields(spec.config),
        "chat template": [_digest(getattr(tokenizer, "chat_template", None)), _digest(chat.user_turn(tokenizer))],
    }
    return _as_stored(found)


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    found = [name for name in now if name not in ("config", "chat template") and then[name] != now[name]]
    # A new version of Transformers may add fields to a config, or drop some.
    found += [name for name, x in now.get("config", {}).items() if then["config"].get(name, x) != x]
    # A template may print the date, and an edit to it may leave a user's turn as it was.
    if "chat template" in now and all(a != b for a, b in zip(then["chat template"], now["chat template"], strict=True)):
        found.append("chat template")
    return found


def _name_in(table: Mapping[str, type], value: object) -> str:
    return next((name for name, kind in table.items() if type(value) is kind), type(value).__name__)


def storage_of(options: Options) -> dict[str, Any]:
    """The `kv` options that decide what is stored, as opposed to where."""
    policy = options.policy
    settings = {key: value for key, value in asdict(policy).items() if key not in ("offload", "host_attention")}
    return {"kv": _name_in(CACHES, policy), **settings} if policy.rounds or policy.evicts else {"kv": "auto"}


def lossy_reading(options: Options, tokens: int) -> str | None:
    """The pattern under which a prompt of this length is read, unless it is read densely."""
    pattern = options.pattern
    if isinstance(pattern, Dense) or tokens < options.dense_below:
        return None
    return f"attn={_name_in(PATTERNS, pattern)!r}, as {pattern!r:.300}"


def reading_key(patch: Patch, tokenizer: Any, content: Any) -> str:
    """A digest that differs wherever reading `content`, which is any JSON value, would give another cache."""
    options, model = patch.options, identity(patch.spec, tokenizer, torch.tensor(chat.encode(tokenizer, _PROBE)))
    model["chat template"].pop()  # The rendered turn, which may hold today's date.
    how: list[Any] = [storage_of(options), weights_digest(patch.spec.embedding)]
    if not isinstance(pattern := options.pattern, Dense):
        how += [repr(pattern), repr(getattr(pattern, "heads", None)), options.dense_below]
        how += [options.chunk_size] * pattern.depends_on_chunks
    return _digest([content, model, how])
