"""Turning a request into tasks, or refusing it before the model does any work."""

import torch

from .. import chat
from ..patches.long_text import tokens_if_too_many
from .engine import Engine, Task
from .protocol import ApiError, ChatRequest, CompletionRequest, Request

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.


def _too_long(engine: Engine, tokens: str, new: int | None, param: str) -> ApiError:
    reply = "" if new is None else f", and {new:,} more are asked for"
    return ApiError(
        400,
        f"The prompt has {tokens} tokens{reply}. This server's maximum context length is {engine.max_context:,} "
        f"tokens, as far as they fit in memory. Shorten the prompt{' or lower max_tokens' * bool(reply)}.",
        "context_length_exceeded",
        param,
    )


def _check_text(engine: Engine, text: str, param: str) -> None:
    """Encoding a huge text would itself take gigabytes."""
    chat.check_text(text)
    if tokens := tokens_if_too_many(engine.tokenizer, text, engine.max_context):
        raise _too_long(engine, f"about {tokens:,}", None, param)


def _check_ids(engine: Engine, ids: list[int], param: str) -> None:
    """On a GPU, one id outside the table would end the process."""
    if ids and not 0 <= min(ids) <= max(ids) < engine.vocabulary:
        message = f"{param} has a token that the model lacks. Its ids go from 0 to {engine.vocabulary - 1}."
        raise ApiError(400, message, "invalid_value", param)


def _choices(engine: Engine, request: Request, ids: list[int], asked: int | None, default: int) -> list[Task]:
    param = "messages" if (is_chat := isinstance(request, ChatRequest)) else "prompt"
    if not ids:
        raise ApiError(400, "The prompt is empty. Give it some text.", "invalid_value", param)
    new = asked or max(1, min(default, engine.max_context - len(ids)))
    if not engine.fits(len(ids), new):
        raise _too_long(engine, f"{len(ids):,}", asked, param)
    _check_ids(engine, ids, param)
    _check_ids(engine, list(request.sampling(0).logit_bias), "logit_bias")
    prompt, stops = torch.tensor(ids, device="cpu"), request.stops
    return [Task(prompt, new, request.sampling(x), stops, is_chat, request.cache_salt) for x in range(request.n)]


def tasks_of(engine: Engine, request: ChatRequest | CompletionRequest, max_new_tokens: int) -> list[Task]:
    """One for each choice. In messages the names of special tokens stay text, and in a raw prompt they are tokens."""
    if isinstance(request, ChatRequest):
        if len(limits := {request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "invalid_value", "max_tokens")
        messages = [message.for_template() for message in request.messages]
        _check_text(engine, "\n".join(f"{x['role']}{x.get('name', '')} {x['content']}" for x in messages), "messages")
        ids = chat.messages_ids(engine.tokenizer, messages)
        return _choices(engine, request, ids, next(iter(limits), None), max_new_tokens)
    tasks = []
    for prompt in request.prompts:
        if isinstance(prompt, str):
            _check_text(engine, prompt, "prompt")
            prompt = list(engine.tokenizer(prompt, verbose=False)["input_ids"])
        tasks += _choices(engine, request, prompt, request.max_tokens, COMPLETION_TOKENS)
    return tasks
