"""Reading and writing sizes and token counts."""

import re

import humanfriendly

from ..errors import OptionError

GIB = 2**30
_TOKENS = {"": 1, "K": 2**10, "M": 2**20}


def parse_bytes(value: object) -> int:
    try:
        size = int(humanfriendly.parse_size(str(value).replace("_", "")))
    except (humanfriendly.InvalidSize, OverflowError):
        size = 0
    if not size:
        raise OptionError(
            f"{value!r} is not a memory size. Pass a positive number of bytes, or text such as '76GiB' or '500MB'."
        )
    return size


def parse_tokens(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KM]?)", str(value).strip().upper().replace("_", ""))
    if not (count := int(float(match[1]) * _TOKENS[match[2]]) if match else 0):
        raise OptionError(f"{value!r} is not a number of tokens. Pass a positive number, such as 160000, 128K or 1M.")
    return count


def show_bytes(size: float) -> str:
    for name, unit in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"
