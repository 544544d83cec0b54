"""The quality of a lossy prefill on a long prompt: KL on prose, and the loss on codes that were planted far back.

The prompt is a real text with facts spread through it. The facts are repeated near its end, in another order, and more
of the text follows them, so that a pattern's dense tail does not cover the repeats.
"""

import itertools
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import chat
from ...errors import InputError

CODES, SCORED, TAIL = 32, 512, 128  # Planted codes, scored positions of prose, and tokens after the last repeat.
_COLOURS = ("red", "blue", "green", "yellow", "black", "white", "silver", "purple")
_PLACES = ("harbour", "museum", "bakery", "library", "orchard", "station", "theatre", "chapel")


@dataclass(frozen=True)
class Prompt:
    ids: Tensor  # [1, tokens]
    prose: range  # The positions that KL is averaged over.
    codes: tuple[range, ...]  # The positions of each repeated code's tokens.


class Prediction(NamedTuple):
    """What a model predicted for a `Prompt`."""

    prose: Tensor  # [positions, vocabulary] log-probabilities.
    nats: Tensor  # [codes]: the negative log-likelihood of each repeated code.
    found: Tensor  # [codes]: whether greedy decoding would have given the whole code.

    @classmethod
    def of(cls, prompt: Prompt, logits: list[Tensor]) -> "Prediction":
        """From the logits that predict the prose, and then those that predict each code."""
        prose, *codes = (x.float().log_softmax(-1).cpu() for x in logits)
        pairs = [(rows, prompt.ids[0, at.start : at.stop].cpu()) for rows, at in zip(codes, prompt.codes, strict=True)]
        nats = torch.stack([-rows.gather(1, ids[:, None]).sum() for rows, ids in pairs])
        return cls(prose, nats, torch.tensor([rows.argmax(1).equal(ids) for rows, ids in pairs]))


class Quality(NamedTuple):
    """A `Prediction` beside the stock model's."""

    kl: float
    extra_nats: float  # The mean over the codes. It is negative where the codes became more likely.
    extra_nats_error: float  # The standard error of that mean.
    found: int
    agreement: float  # The share of the positions of prose at which both have the same top token.


def build(
    tokenizer: Any, text: str, tokens: int, seed: int = 0, *, scored: int = SCORED, at_most: bool = False
) -> Prompt:
    """A prompt of `tokens` tokens from the start of `text`, or with `at_most` of fewer if the text ends first.

    `seed` chooses the codes and their order, and `scored` is the number of positions of prose.
    """
    generator = random.Random(seed)
    names = generator.sample(list(itertools.product(_COLOURS, _PLACES)), CODES)
    facts = [
        [
            chat.encode(tokenizer, part)
            for part in (f"\nThe code of the {colour} {place} is ", str(generator.randrange(10**5, 10**6)), ".\n")
        ]
        for colour, place in names
    ]
    ids = chat.leading_ids(tokenizer)
    length = tokens - len(ids) - 2 * sum(len(part) for fact in facts for part in fact)
    source, planted = chat.encode(tokenizer, text)[: max(0, length)], length - scored - TAIL
    if planted < CODES:
        raise InputError(
            f"{tokens:,} tokens leave no room for the codes. Ask for more than {tokens - planted + CODES:,}."
        )
    if len(source) < (needed := scored + TAIL + CODES if at_most else length):
        raise InputError(f"The text has {len(source):,} tokens and {needed:,} are needed. Give a longer text.")

    planted = len(source) - scored - TAIL
    cuts = [0, *(planted * (2 * index + 1) // (2 * CODES) for index in range(CODES))]
    for (start, stop), fact in zip(itertools.pairwise(cuts), facts, strict=True):
        ids += itertools.chain(source[start:stop], *fact)
    ids += source[cuts[-1] : -TAIL]
    prose, codes = range(len(ids) - scored, len(ids)), []
    for lead, code, end in generator.sample(facts, CODES):
        codes.append(range(len(ids) + len(lead), len(ids) + len(lead) + len(code)))
        ids += lead + code + end
    return Prompt(torch.tensor([ids + source[-TAIL:]]), prose, tuple(codes))


def read(prompt: Prompt, logits: Tensor) -> Prediction:
    """`logits` is [positions, vocabulary], for the last positions of the prompt."""
    first = prompt.ids.shape[1] - len(logits) + 1  # The position that the first row predicts.
    return Prediction.of(prompt, [logits[x.start - first : x.stop - first] for x in (prompt.prose, *prompt.codes)])


@torch.no_grad()
def predict(model: Any, prompt: Prompt) -> Prediction:
    """Run `prompt` through a stock or patched model."""
    kept = prompt.ids.shape[1] - prompt.prose.start + 1
    return read(prompt, model(prompt.ids.to(model.device), logits_to_keep=kept, use_cache=False).logits[0])


def compare(ours: Prediction, stock: Prediction) -> Quality:
    kl, extra = (stock.prose.exp() * (stock.prose - ours.prose)).sum(-1).mean(), ours.nats - stock.nats
    error, agreement = extra.std() / len(extra) ** 0.5, (ours.prose.argmax(1) == stock.prose.argmax(1)).float().mean()
    return Quality(float(kl), float(extra.mean()), float(error), int(ours.found.sum()), float(agreement))
