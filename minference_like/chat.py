"""Turning a user's text into a model's prompt, and knowing where its reply ends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from .errors import InputError, OptionError
from .utils.special_tokens import SpecialTokens

_SLOT = "\ue000slot\ue001"  # Private-use characters, which no template contains.
_TURN_ENDS = ("<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|end|>", "<|user|>", "<|observation|>", "<|endoftext|>")
_SEQUELS = ("\n\nA", "", " A", "\n\n A", "\n\n\nA", "\n" * 9 + "A")  # Each may merge with a text's end in its own way.


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not valid Unicode at character {error.start}, as happens when bytes in another encoding are "
            "read as UTF-8. Pass it in UTF-8."
        ) from None


def _is_mistral_common(tokenizer: Any) -> bool:
    """It builds its prompts from ids, and never takes text for a special token."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def encode(tokenizer: Any, text: str) -> list[int]:
    """A user's text. The name of a special token in it stays text, and cannot end the turn."""
    check_text(text)
    if _is_mistral_common(tokenizer):
        return list(tokenizer.encode(text, add_special_tokens=False))
    special = SpecialTokens(tokenizer)
    return special.encode(special.hide(text))


def _rendered(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> str:
    settings = dict(tokenize=False, add_generation_prompt=True, enable_thinking=False)
    try:
        return str(tokenizer.apply_chat_template(messages, **settings))
    except TemplateError as error:
        raise InputError(
            f"The model's chat template refuses these messages ({error}). Change them; a system message can go into "
            "the user's."
        ) from error


def _frame(tokenizer: Any) -> str:
    if (rendered := _rendered(tokenizer, [{"role": "user", "content": _SLOT}])).count(_SLOT) != 1:
        raise InputError(
            "The tokenizer's chat template does not show a user's message once. Set tokenizer.chat_template."
        )
    return rendered


def conversation_ids(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The ids that `apply_chat_template` gives, except that special tokens in the messages stay text."""
    special = SpecialTokens(tokenizer, _frame(tokenizer))
    hidden = [{key: special.hide(x) if isinstance(x, str) else x for key, x in each.items()} for each in messages]
    check_text(rendered := _rendered(tokenizer, hidden))
    return special.encode(rendered)


def _own_turn(tokenizer: Any) -> tuple[list[int], list[int]] | None:
    """ChatGLM3 and Qwen-1 were trained on a message's ids between the ids of its frame."""
    return tokenizer.user_turn() if hasattr(tokenizer, "user_turn") else None


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as a BOS token."""
    plain, marked = encode(tokenizer, "a"), list(tokenizer("a")["input_ids"])
    return marked[: marked.index(plain[0])] if plain[0] in marked else []


def user_turn(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The token ids before and after the content of a user's turn, up to where the reply begins.

    Tokens can merge across either end of the content, so use `prompt_ids` to build a prompt.
    """
    if own := _own_turn(tokenizer):
        return own
    if _is_mistral_common(tokenizer):
        ids = prompt_ids(tokenizer, "a")
        at = ids.index(encode(tokenizer, "a")[0])
        return ids[:at], ids[at + 1 :]
    if not getattr(tokenizer, "chat_template", None):
        return leading_ids(tokenizer), encode(tokenizer, "\n")
    before, after = (tokenizer(part, add_special_tokens=False)["input_ids"] for part in _frame(tokenizer).split(_SLOT))
    return list(before), list(after)


def messages_ids(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """A conversation up to where the next reply begins, for any tokenizer. Without a template it is plain lines."""
    for message in messages:
        check_text(message["content"])
    if _own_turn(tokenizer):
        return list(tokenizer.conversation_ids(messages))
    if _is_mistral_common(tokenizer):
        return list(tokenizer.apply_chat_template(messages, return_dict=False))
    if not getattr(tokenizer, "chat_template", None):
        return leading_ids(tokenizer) + encode(tokenizer, "".join(f"{each['content']}\n" for each in messages))
    probe = [{"role": "system", "content": _SLOT}, {"role": "user", "content": "A"}]
    if messages[0]["role"] == "system" and _SLOT not in _rendered(tokenizer, probe):
        raise InputError("The model's chat template leaves out a system message. Put it into the user's message.")
    return conversation_ids(tokenizer, messages)


def prompt_ids(
    tokenizer: Any, text: str, system: str | None = None, later: Sequence[Mapping[str, Any]] = ()
) -> list[int]:
    """`text` as a user's turn, after a `system` message and before the `later` messages of the conversation."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    return messages_ids(tokenizer, [*opening, {"role": "user", "content": text}, *later])


def shared_start(prompts: Iterable[list[int]]) -> int:
    """The length of their common start."""
    columns = list(zip(*prompts, strict=False))
    return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))


@dataclass(frozen=True)
class OpenTurn:
    """A user's turn that has a long text in it, and still lacks its question.

    Its ids stop before any token that a question could change. So they and `rest` together are the `prompt_ids` of the
    text and the question, although only the text's `ending` is encoded again.
    """

    ending: str = "A"  # The default suits ids that stop exactly where their text does.
    system: str | None = None

    @classmethod
    def of(cls, tokenizer: Any, text: str, system: str | None = None) -> tuple[list[int], "OpenTurn"]:
        whole = prompt_ids(tokenizer, text + _SEQUELS[0], system)
        for turn in (cls(text[-256:], system), cls(text, system)):
            probe, settled = turn._probe(tokenizer)
            if (kept := len(whole) - len(probe) + settled) > 0 and whole[kept:] == probe[settled:]:
                return whole[:kept], turn
        return user_turn(tokenizer)[0] + encode(tokenizer, text), cls()  # The whole text is one unsettled token.

    def _probe(self, tokenizer: Any) -> tuple[list[int], int]:
        prompts = [prompt_ids(tokenizer, self.ending + sequel, self.system) for sequel in _SEQUELS]
        return prompts[0], shared_start(prompts)

    def rest(self, tokenizer: Any, question: str, later: Sequence[Mapping[str, Any]] = ()) -> list[int]:
        """The ids from there up to where the reply begins, which is after the `later` messages."""
        probe, settled = self._probe(tokenizer)
        ids = prompt_ids(tokenizer, f"{self.ending}\n\n{question}", self.system, later)
        if ids[:settled] != probe[:settled]:
            raise InputError(
                "This chat template writes the first turn anew once others follow, and that turn holds the text. "
                "Leave the system message out, or ask single questions."
                if later
                else "This tokenizer merges the question's start with the text's end, which was read already. "
                "Start the question with a word."
            )
        return ids[settled:]


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every token that ends a reply. Checkpoints list them in different places, and often not all in one."""
    found: list[int | None] = []
    for ids in (
        model.generation_config.eos_token_id,
        getattr(model.config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ):
        found += ids if isinstance(ids, list | tuple) else [ids]
    added = {} if _is_mistral_common(tokenizer) else tokenizer.get_added_vocab() | getattr(tokenizer, "commands", {})
    return [token for token in dict.fromkeys(found + [added.get(name) for name in _TURN_ENDS]) if token is not None]


def on_device(ids: list[int] | Tensor, model: Any) -> Tensor:
    """A batch of one row. A model whose first weights rest on disk fetches its input from the host."""
    return torch.as_tensor(ids, device="cpu" if model.device.type == "meta" else model.device)[None]


def generate(model: Any, tokenizer: Any, ids: list[int] | Tensor, max_new_tokens: int, **options: Any) -> str:
    """The reply to one prompt, greedy unless `options` say otherwise."""
    if options.pop("return_dict_in_generate", False):
        raise OptionError("The reply is text, so return_dict_in_generate has no use. Call model.generate for scores.")
    prompt, stops = on_device(ids, model), stop_ids(model, tokenizer)
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else next(iter(stops), 0)
    settings = {"do_sample": False, "eos_token_id": stops or None, "pad_token_id": pad, "max_length": None, **options}
    if options.get("stop_strings") or model.generation_config.stop_strings or options.get("assistant_tokenizer"):
        settings["tokenizer"] = tokenizer
    # The mask is explicit because padding cannot be told from the end of a turn where pad equals eos.
    output = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_new_tokens, **settings
    )
    output = getattr(output, "sequences", output)  # The checkpoint's generation config may ask for a dict.
    reply = [token for token in output[0, prompt.shape[1] :].tolist() if token not in stops]
    return str(tokenizer.decode(reply, skip_special_tokens=True)).strip()
