"""Turning a user's text into a model's prompt, and knowing where its reply ends."""

from typing import Any

import torch
from torch import Tensor

from .errors import InputError

_SLOT = "\ue000slot\ue001"  # Private-use characters, which no template contains.
_TURN_ENDS = ("<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|end|>", "<|user|>", "<|observation|>", "<|endoftext|>")


def encode(tokenizer: Any, text: str) -> list[int]:
    """A user's text. The name of a special token in it stays text, and cannot end the turn."""
    return list(tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"])


def user_turn(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The token ids before and after the content of a user's turn, up to where the reply begins."""
    if hasattr(tokenizer, "user_turn"):  # ChatGLM3's special tokens cannot be written as text, so it has no template.
        return tokenizer.user_turn()  # type: ignore[no-any-return]
    if not getattr(tokenizer, "chat_template", None):
        plain, marked = encode(tokenizer, "a"), list(tokenizer("a")["input_ids"])
        return marked[: marked.index(plain[0])] if plain[0] in marked else [], encode(tokenizer, "\n")
    rendered = tokenizer.apply_chat_template(
        [{"role": "user", "content": _SLOT}], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    if rendered.count(_SLOT) != 1:
        raise InputError(
            "The tokenizer's chat template does not show a user's message once. Set tokenizer.chat_template."
        )
    before, after = (list(tokenizer(part, add_special_tokens=False)["input_ids"]) for part in rendered.split(_SLOT))
    return before, after


def prompt_ids(tokenizer: Any, text: str) -> list[int]:
    before, after = user_turn(tokenizer)
    return before + encode(tokenizer, text) + after


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every token that ends a reply. Checkpoints list them in different places, and often not all in one."""
    found: list[int | None] = []
    for ids in (
        model.generation_config.eos_token_id,
        getattr(model.config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ):
        found += ids if isinstance(ids, list | tuple) else [ids]
    added = {**tokenizer.get_added_vocab(), **getattr(tokenizer, "commands", {})}
    return [token for token in dict.fromkeys(found + [added.get(name) for name in _TURN_ENDS]) if token is not None]


def generate(model: Any, tokenizer: Any, ids: list[int] | Tensor, max_new_tokens: int, **options: Any) -> str:
    """The reply to one prompt, greedy unless `options` say otherwise."""
    prompt, stops = torch.as_tensor(ids, device=model.device)[None], stop_ids(model, tokenizer)
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else next(iter(stops), 0)
    settings = {"do_sample": False, "eos_token_id": stops or None, "pad_token_id": pad, "max_length": None, **options}
    # The mask is explicit because padding cannot be told from the end of a turn where pad equals eos.
    output = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_new_tokens, **settings
    )
    reply = [token for token in output[0, prompt.shape[1] :].tolist() if token not in stops]
    return str(tokenizer.decode(reply, skip_special_tokens=True)).strip()
