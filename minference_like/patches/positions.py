"""Models whose positions depend on the length of the prompt, or on earlier prompts."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from ..kernels.masks import END
from ..memory.placement import device_of
from .images import without_image_offsets
from .spec import ModelSpec

_REMEMBERING = threading.RLock()  # Held while a model that remembers its prompts works on one.


def _rope_types(spec: ModelSpec) -> dict[str | None, str]:
    """By the type of layer, for a model that has several."""
    kinds = getattr(spec.rotary, "rope_type", "")
    return kinds if isinstance(kinds, dict) else {None: kinds}


def longrope_switch(spec: ModelSpec) -> int:
    """The length past which LongRoPE takes its long frequencies."""
    settings = spec.config.rope_parameters
    return max(
        x.get("original_max_position_embeddings", 0) for x in (settings, *settings.values()) if isinstance(x, dict)
    )


def steady_length(spec: ModelSpec) -> int:
    """The longest context whose keys do not depend on how long it is."""
    kinds, lengths = set(_rope_types(spec).values()), [END]
    if "dynamic" in kinds:
        lengths.append(spec.config.max_position_embeddings)
    if "longrope" in kinds:
        lengths.append(longrope_switch(spec))
    if getattr(spec.decoder, "takes_padding_mask", False):  # Qwen-1.
        lengths.append(spec.config.seq_length)
    if spec.dual_chunk is not None:
        lengths.append(spec.dual_chunk.original or END)
    return min(lengths)


def scale_with_length(spec: ModelSpec) -> bool:
    """Whether a prompt that is read in several calls can get other keys than in one."""
    is_qwen_1 = getattr(spec.decoder, "takes_padding_mask", False)
    return bool({"dynamic", "longrope"} & set(_rope_types(spec).values())) or is_qwen_1 or spec.dual_chunk is not None


@contextlib.contextmanager
def fresh_positions(spec: ModelSpec) -> Iterator[None]:
    """Keep what the model remembers of other prompts out of this one's positions."""
    kinds, zero = _rope_types(spec), torch.zeros(1, 1, 1, device=device_of(spec.modules[0]))
    remembers = {"dynamic", "longrope"} & set(kinds.values()) or any("rope_deltas" in vars(x) for x in spec.path)
    with _REMEMBERING if remembers else contextlib.nullcontext(), without_image_offsets(spec):
        for layer_type, kind in kinds.items():
            if "dynamic" in kind:  # It keeps the scale of the longest context so far, until it meets a short one.
                spec.rotary(zero, zero[0].long(), *filter(None, [layer_type]))  # type: ignore[misc]
        yield
