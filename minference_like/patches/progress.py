"""The progress bar of a prefill."""

import sys
from typing import Any

from ..kernels.library import installed

_LONG = 2048  # Tokens from which a bar may appear unasked, if the prefill also takes over a second.


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def bar(**options: Any) -> Any:
    """A widget in a notebook that can show one, else a line of text."""
    if in_notebook() and installed("ipywidgets"):
        from tqdm.auto import tqdm as widget

        return widget(**options)
    from tqdm import tqdm

    return tqdm(**options)


def prefill_bar(tokens: int, wanted: bool | None) -> Any | None:
    watched = in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if not (wanted or (wanted is None and tokens >= _LONG and watched)):
        return None
    return bar(
        total=tokens,
        desc="Prefill",
        unit=" tokens",
        unit_scale=True,
        smoothing=0,
        delay=0 if wanted else 1,
        leave=bool(wanted),
    )
