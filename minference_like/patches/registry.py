"""From `config.model_type` to what sets that architecture apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import OptionError, UnsupportedModelError
from ..kernels.masks import END
from ..planning.shape import Shape


def no_window(config: Any, layer: int) -> int | None:
    return None


def window_in_every_layer(config: Any, layer: int) -> int | None:
    return getattr(config, "sliding_window", None)


def window_by_layer_type(config: Any, layer: int) -> int | None:
    """The window of the layers that `layer_types` marks, or of all layers if the config has no such list."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] not in ("full_attention", "sliding_attention"):
        raise UnsupportedModelError(
            f"Layer {layer} is of type {kinds[layer]!r}. Only full and sliding attention can be patched."
        )
    return window_in_every_layer(config, layer) if not kinds or kinds[layer] == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    """A decoder whose layers mix positions only in attention, which goes through Transformers' `AttentionInterface`."""

    model_type: str
    layers: str = "layers"  # These four are attributes of the base model.
    embedding: str = "embed_tokens"
    norm: str = "norm"
    rotary: str = "rotary_emb"
    attention: str = "self_attn"  # An attribute of each layer.
    window: Callable[[Any, int], int | None] = window_by_layer_type
    latent: bool = False  # DeepSeek's latent attention.
    dual_chunk: bool = False  # `dual_chunk_attention_config` is honoured; heads must rotate half against half.
    mlp_copies: int = 3  # Tensors of `intermediate_size` alive at once in the MLP: 4 if gate and up are fused.

    def shape(self, config: Any, itemsize: int, shards: int = 1) -> Shape:
        windows = tuple(min(self.window(config, layer) or END, END) for layer in range(config.num_hidden_layers))
        return Shape.of(config, itemsize, windows, self.latent, self.mlp_copies, shards)


FAMILIES: dict[str, Family] = {}


def register(family: Family) -> Family:
    """Make `patch` and `plan` accept an architecture.

    A later call for the same `model_type` replaces an earlier one.
    """
    if not isinstance(family, Family):
        raise OptionError(f"register takes a Family, not {family!r}. Call register(Family(model_type='my_model')).")
    FAMILIES[family.model_type] = family
    return family


def family_of(config: Any) -> Family:
    model_type = getattr(config, "model_type", None)
    if model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"No family is registered for model_type {model_type!r}. Load one of {', '.join(sorted(FAMILIES))}, or "
            f"describe yours with minference_like.register(minference_like.Family(model_type={model_type!r}))."
        )
    return FAMILIES[model_type]
