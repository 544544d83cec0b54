"""Reading and writing sizes and token counts."""

import re

from .errors import OptionError

GIB = 2**30
_BYTES = {
    "": 1,
    "B": 1,
    "KIB": 2**10,
    "MIB": 2**20,
    "GIB": 2**30,
    "TIB": 2**40,
    "KB": 10**3,
    "MB": 10**6,
    "GB": 10**9,
    "TB": 10**12,
}
_TOKENS = {"": 1, "K": 2**10, "M": 2**20}


def _parse(value: object, units: dict[str, int]) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(value).strip().upper().replace("_", ""))
    return int(float(match[1]) * units[match[2]]) if match and match[2] in units else 0


def parse_bytes(value: object) -> int:
    if not (size := _parse(value, _BYTES)):
        raise OptionError(
            f"{value!r} is not a memory size. Pass a positive number of bytes, or text such as '76GiB' or '500MB'."
        )
    return size


def parse_tokens(value: object) -> int:
    if not (count := _parse(value, _TOKENS)):
        raise OptionError(f"{value!r} is not a number of tokens. Pass a positive number, such as 160000, 128K or 1M.")
    return count


def show_bytes(size: float) -> str:
    for name, unit in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"
