"""The model `minference_like` for lm-evaluation-harness. Importing this module registers it."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..compat.legacy import register_legacy_models
from ..errors import OptionError, warn
from ..kernels import devices
from ..patches.api import apply, make_options
from ..utils.versions import require

require("lm_eval", "lm-eval")

from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402

NAME = "minference_like"
_OURS = [name for name in inspect.signature(make_options).parameters if name != "unknown"]


def _take_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `patch`. One of a method's own may be given as `attn_kwargs.preset=fast`."""
    options = {name: arguments.pop(name) for name in _OURS if name in arguments}
    for key in [key for key in arguments if key.partition(".")[0] in _OURS]:
        name, _, inner = key.partition(".")
        if not name.endswith("_kwargs") or not isinstance(options.get(name, {}), dict):
            raise OptionError(f"The model argument {key} cannot be used. Write it as attn_kwargs.preset=fast.")
        options[name] = {**options.get(name, {}), inner: arguments.pop(key)}
    return options


@register_model(NAME)
class PatchedLM(HFLM):  # type: ignore[misc]
    """It takes the arguments of the model `hf`, and the options of `patch`."""

    def __init__(self, pretrained: Any = None, **arguments: Any) -> None:
        if pretrained is None:
            raise OptionError("No model is named. Pass --model_args pretrained=MODEL.")
        given = _take_options(arguments)
        self._options, self._warned, self._continuation = make_options(**given), set[str](), None
        self._method = " and ".join(f"{name}={given[name]!r}" for name in ("kv", "decode") if name in given)
        if arguments.get("device", "cuda") in ("cuda", "cuda:0"):  # The default, also where there is no such GPU.
            best = devices.default_device()
            arguments["device"] = arguments.get("device", "cuda") if best.type == "cuda" else str(best)
        register_legacy_models()
        super().__init__(pretrained, **arguments)
        apply(self.model, self._options)

    def _warn_once(self, requests: Sequence[Any], why: str) -> None:
        """About the tasks that cannot see a lossy cache or sparse decoding."""
        policy, tasks = self._options.policy, {str(request.task_name) for request in requests} - self._warned
        if tasks and (policy.exact() != policy or self._options.decoding.name == "sparse"):
            self._warned |= tasks
            warn(
                f"{self._method} has no effect on {', '.join(sorted(tasks))}: {why}, and a first prompt attends to "
                "exact keys. To measure it, run a task that generates, such as ruler_vt, or minference-like check."
            )

    def loglikelihood(self, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        self._warn_once(requests, "its answers are scored within the prompt")
        return super().loglikelihood(requests, *args, **kwargs)

    def loglikelihood_rolling(self, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        self._warn_once(requests, "its text is scored as a prompt")
        return super().loglikelihood_rolling(requests, *args, **kwargs)

    def generate_until(self, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        self._warn_once([x for x in requests if x.args[1].get("max_gen_toks") == 1], "it generates a single token")
        return super().generate_until(requests, *args, **kwargs)

    def _loglikelihood_tokens(self, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        self._continuation = max((len(continuation) for *_, continuation in requests), default=None)  # type: ignore[assignment]
        return super()._loglikelihood_tokens(requests, *args, **kwargs)

    def _model_call(self, inps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Only the logits that can be scored, since all of a long prompt's would not fit. HFLM counts from the end."""
        logits: Tensor = super()._model_call(inps, *args, **kwargs)
        if self._continuation is None:
            return logits
        padding = int(inps.flip(1).eq(0).cumprod(1).sum(1).max())  # HFLM pads with zeros on the right.
        return logits[:, -(self._continuation + padding) :]
