"""Every family in bf16 and fp16. A patched model may err against fp32 twice as much as the stock one does."""

import copy

import pytest
import torch
from support import FAMILIES, cache_of, on, padded, prompt, tiny

import minference_like as ml

OPTIONS = [
    {},
    {"kv": "offload"},
    {"attn": "sparse", "attn_kwargs": {"threshold": 0, "n_last": 5}},
]


def conversation(model):
    """The logits of a padded prompt, of a second turn and of some decoding steps."""
    inputs = padded(200, 90)
    first, mask = model(**inputs), inputs["attention_mask"]
    logits = [first.logits[mask.bool()]]
    for turn in (prompt(70, 2, seed=2), *prompt(8, 2, seed=3).split(1, 1)):
        mask = torch.cat([mask, torch.ones_like(turn)], 1)
        logits.append(model(turn, attention_mask=mask, **on(cache_of(first))).logits.flatten(0, 1))
    return [x.float() for x in (logits[0], logits[1], torch.cat(logits[2:]))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_conversation(family, dtype):
    stock = tiny(family, dtype=dtype).requires_grad_(False)
    exact, theirs = conversation(copy.deepcopy(stock).float()), conversation(stock)
    # Medians, because rounding now and then sends a token to another expert, in the stock model too.
    allowed = 2 * torch.stack([(a - b).abs().median() for a, b in zip(theirs, exact, strict=True)])
    for options in OPTIONS:
        ours = conversation(ml.patch(copy.deepcopy(stock), chunk_size=128, dense_below=0, **options))
        assert (torch.stack([(a - b).abs().median() for a, b in zip(ours, exact, strict=True)]) <= allowed).all()
