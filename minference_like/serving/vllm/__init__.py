"""Our attention back end for vLLM. Every vLLM process calls `register`, which changes nothing until it is chosen."""

import functools
from typing import Any

from ...errors import OptionError
from ...utils.versions import VersionError

TESTED = "0.33"
KEY = "minference_like"  # Of our options in vLLM's `additional_config`.
_BACKEND = f"{__name__}.backend.Backend"


def is_tested() -> bool:
    import vllm

    return str(vllm.__version__).startswith(f"{TESTED}.")


def check_version() -> None:
    import vllm

    if not is_tested():
        raise VersionError(
            f"minference_like's back end was tested with vLLM {TESTED}, and this is {vllm.__version__}, whose cache "
            f'may be laid out differently. Run: pip install "vllm=={TESTED}.*"'
        )


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():  # Another plugin's back end keeps its place.
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if is_tested():
        _watch_the_choice()


@functools.cache
def _watch_the_choice() -> None:
    """vLLM would ignore our options beside another back end, and on a CPU it would ignore the choice of ours."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.platforms import current_platform

    original = current_platform.get_attn_backend_cls

    def choose(selected: Any, *args: Any, **kwargs: Any) -> str:
        is_ours = selected is not None and selected.get_path() == _BACKEND
        options = getattr(get_current_vllm_config_or_none(), "additional_config", None)
        if not is_ours and isinstance(options, dict) and KEY in options:
            raise OptionError(
                f"The additional config has options for {KEY}, whose back end is not chosen. Pass --attention-backend "
                "CUSTOM. If another plugin has taken that name, leave it out of VLLM_PLUGINS."
            )
        if not is_ours or not current_platform.is_cpu():
            return str(original(selected, *args, **kwargs))
        needs = kwargs["attn_selector_config"]._asdict()
        if reasons := selected.get_class().validate_configuration(device_capability=None, **needs):
            raise OptionError(f"{KEY}'s back end cannot run this: {'; '.join(reasons)}. Choose another back end.")
        return _BACKEND

    current_platform.get_attn_backend_cls = choose
