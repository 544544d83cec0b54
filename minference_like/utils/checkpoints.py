"""Telling checkpoints apart, and refusing one that does not fill its model."""

import hashlib
from typing import Any

import torch

from ..errors import UnsupportedModelError


def weights_digest(model: torch.nn.Module) -> str:
    """From every weight's shape and a sample of its values. Saved documents hold it, so it must never change."""
    digest = hashlib.sha256()
    for x in model.parameters():
        digest.update(str(tuple(x.shape)).encode())
        if type(x.data) is torch.Tensor and not x.is_meta:
            flat = x.data.reshape(-1)
            digest.update(flat[:: max(1, len(flat) // 61)].cpu().float().numpy().tobytes())
    return digest.hexdigest()


def check_weights(name: object, info: dict[str, Any], allow_extra: bool = True) -> None:
    """Transformers fills missing and misshapen weights with random numbers. We refuse the checkpoint."""
    problems = [f"{key} is missing" for key in sorted(info["missing_keys"])]
    problems += [
        f"{key} is {list(found)}, not {list(wanted)}" for key, found, wanted in sorted(info["mismatched_keys"])
    ]
    problems += [] if allow_extra else [f"{key} has no place in the model" for key in sorted(info["unexpected_keys"])]
    if problems:
        more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise UnsupportedModelError(
            f"The checkpoint {name} does not match its config: {'; '.join(problems[:4])}{more}. Download it again, "
            "or use the config.json that came with it."
        )
