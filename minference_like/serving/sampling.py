"""A request's way of choosing tokens, as options of `generate`."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_COLDEST = 1e-5  # Dividing logits by less could overflow, and the choice is greedy all the same.
_OFF = {"top_p": 1, "top_k": 0, "min_p": 0}


@dataclass(frozen=True)
class Sampling:
    """Where a value is None, the model's generation config decides."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def options(self, config: Any, prompt_tokens: int) -> dict[str, Any]:
        limits = {name: x for name in _OFF if (x := getattr(self, name)) is not None}
        narrows = any(x != _OFF[name] for name, x in limits.items())
        temperature = config.temperature if self.temperature is None else self.temperature
        is_asked = self.temperature is not None or narrows or bool(config.do_sample)
        samples = is_asked and (temperature is None or temperature >= _COLDEST)
        options: dict[str, Any] = {"do_sample": samples}
        if samples:  # Unless it is told otherwise, `generate` keeps only the best 50 tokens.
            options |= {"top_k": config.top_k or 0, **limits}
            options |= {} if self.temperature is None else {"temperature": float(self.temperature)}
        if self.repetition_penalty is not None:
            options["repetition_penalty"] = float(self.repetition_penalty)
        if self.presence_penalty or self.frequency_penalty or self.logit_bias:
            options["logits_processor"] = [lambda ids, scores: self._adjusted(ids[0, prompt_tokens:], scores)]
        return options

    def _adjusted(self, reply: Tensor, scores: Tensor) -> Tensor:
        """OpenAI's penalties count the reply's tokens, and not the prompt's."""
        counts = torch.zeros_like(scores[0]).index_add_(0, reply.to(scores.device), scores.new_ones(len(reply)))
        scores = scores - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)
        scores[0, list(self.logit_bias)] += scores.new_tensor(list(self.logit_bias.values()))
        return scores

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """Later requests must not go on from this one's seed."""
        if self.seed is not None:
            torch.manual_seed(self.seed % 2**64)
        try:
            yield
        finally:
            if self.seed is not None:
                torch.seed()
