"""Replies in OpenAI's format, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .engine import Outcome, Task
from .protocol import ApiError, Request
from .turns import Event


class Reply:
    def __init__(self, request: Request, tasks: list[Task]) -> None:
        self.request, self.tasks, self.is_chat = request, tasks, tasks[0].is_chat
        self.id, self.created = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}", int(time.time())
        self.outcomes: list[Outcome] = []

    def _body(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        kind = f"chat.completion{'.chunk' * self.request.stream}" if self.is_chat else "text_completion"
        return dict(id=self.id, object=kind, created=self.created, model=self.request.model, choices=choices, **more)

    def _choice(self, index: int, text: str, finish_reason: str | None = None, opens: bool = False) -> dict[str, Any]:
        message = {**({"role": "assistant"} if opens else {}), **({"content": text} if text or opens else {})}
        content = {"delta" if self.request.stream else "message": message} if self.is_chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        prompt = sum(len(task.ids) for task in self.tasks[:: self.request.n])
        cached = sum(outcome.cached_tokens for outcome in self.outcomes[:: self.request.n])
        new = sum(outcome.tokens for outcome in self.outcomes)
        counts = dict(prompt_tokens=prompt, completion_tokens=new, total_tokens=prompt + new)
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}

    async def whole(self, events: AsyncIterator[Event]) -> dict[str, Any]:
        texts: list[list[str]] = [[] for _ in self.tasks]
        async for event in events:
            if isinstance(event, str):
                texts[len(self.outcomes)].append(event)
            elif event is not None:
                self.outcomes.append(event)
        choices = [self._choice(at, "".join(texts[at]), x.finish_reason, True) for at, x in enumerate(self.outcomes)]
        return self._body(choices, usage=self._usage())

    async def streamed(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        def line(body: dict[str, Any]) -> str:
            return f"data: {json.dumps(body)}\n\n"

        opened = 0
        try:
            async for event in events:
                if event is None:  # A comment, so that no proxy or client gives up during a long prefill.
                    yield ": waiting\n\n"
                    continue
                if self.is_chat and opened == len(self.outcomes):
                    yield line(self._body([self._choice(opened, "", opens=True)]))
                    opened += 1
                if isinstance(event, str):
                    yield line(self._body([self._choice(len(self.outcomes), event)]))
                else:
                    yield line(self._body([self._choice(len(self.outcomes), "", event.finish_reason)]))
                    self.outcomes.append(event)
            if self.request.stream_options.include_usage:
                yield line(self._body([], usage=self._usage()))
        except ApiError as error:
            yield line(error.body)
        yield "data: [DONE]\n\n"
