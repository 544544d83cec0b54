"""The requests of OpenAI's API that we serve, and its errors. A field that we cannot honour is refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from starlette.responses import Response

from .sampling import Sampling

_MOST_CHOICES = 64
_SEED_STEP = 2654435761  # Between a request's choices. With 1, neighbouring seeds would share them.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
# Fields that clients send, with the one value at which they ask for nothing.
_NEUTRAL = dict(
    logprobs=False, top_logprobs=0, echo=False, best_of=1, suffix="", store=False, include_obfuscation=False,
    response_format={"type": "text"}, modalities=["text"], service_tier="auto", tools=[], tool_calls=[], annotations=[],
)  # fmt: skip
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return json_response(self.body, self.status, headers)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because a request's text, which an error may quote, need not be valid Unicode."""
    return Response(json.dumps(body), status, headers, "application/json")


def invalid(errors: list[Any]) -> ApiError:
    """From pydantic's errors. Of a union's, one about a length says the most, and else the deepest."""
    error = max(errors, key=lambda each: (each["type"].endswith(("too_long", "too_short")), len(each["loc"])))
    if error["type"] == "json_invalid" or not error["loc"][1:]:
        return ApiError(400, "The body is not a JSON object. Send one, with Content-Type: application/json.")
    param = ".".join(str(x)[:60] for x in error["loc"][1:] if x != "str" and not set(str(x)) & set("[-"))
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"This server does not support {param}. Leave it out.", "unsupported_parameter", param)
    return ApiError(400, f"{param}: {error['msg'].removeprefix('Value error, ')}.", "invalid_value", param)


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, given: Any) -> Any:
        def is_neutral(name: str, value: Any) -> bool:
            if name == "parallel_tool_calls" or (name == "tool_choice" and value in ("none", "auto")):
                return True  # There are no tools to call.
            return value is None or (type(value) is type(_NEUTRAL.get(name)) and value == _NEUTRAL[name])

        return {name: x for name, x in given.items() if not is_neutral(name, x)} if isinstance(given, dict) else given


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        named = {} if self.name is None else {"name": self.name}
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **named}


class StreamOptions(_Object):
    include_usage: bool = False


class Request(_Object):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=_MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    cache_salt: str | None = Field(None, max_length=1000)
    # These describe the caller, and ask for nothing. The longest cached start is found without a key.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @field_validator("logit_bias")
    @classmethod
    def _has_ids(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(key.isdecimal() and len(key) < 10 for key in bias):
            raise ValueError("its keys must be token ids")
        return bias

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def sampling(self, choice: int) -> Sampling:
        names = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return Sampling(
            **{name: getattr(self, name) for name in names},
            top_k=self.top_k and max(self.top_k, 0),
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            seed=None if self.seed is None else self.seed + choice * _SEED_STEP,
        )


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)


class CompletionRequest(Request):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(min_length=1, max_length=_MOST_CHOICES, fail_fast=True)]

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt
