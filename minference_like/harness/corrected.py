"""Rules that credit the right answers which the published ones fail, and fail some wrong ones that they credit."""

import re
from typing import Any

from .rules import PUBLISHED, Rule, first, listed

_NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?!\w)"  # Neither "2nd" nor the digits of "func_12".


def _says(text: str, phrase: object) -> bool:
    words = r"\s+".join(map(re.escape, str(phrase).split()))
    return bool(words) and re.search(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE) is not None


def _digits(prediction: str, truth: Any) -> float:
    wanted = str(first(truth))
    return [run for run in re.findall("[0-9]+", prediction) if len(run) >= len(wanted)][:1] == [wanted]


def _value(prediction: str, truth: Any) -> float:
    return PUBLISHED["kv_retrieval"](prediction, truth) or _says(prediction, first(truth))


def _statistic(prediction: str, truth: Any) -> float:
    return [float(number) for number in re.findall(_NUMBER, prediction)[:1]] == [float(first(truth))]


def _result(prediction: str, truth: Any) -> float:
    numbers = re.findall(_NUMBER, re.sub(r"func_\d+\(-?\d+\)", " ", prediction))
    return [float(number) for number in numbers[-1:]] == [float(first(truth))]


def _name(prediction: str, truth: Any) -> float:
    return any(_says(prediction, name) for name in listed(truth))


def _choice(prediction: str, truth: Any) -> float:
    """The option that a marker introduces, else the one that the reply opens with, else a letter that stands alone."""
    text, letter = truth[0].rstrip("."), truth[1]
    marker = re.search(r"(?:answer|option)(?: is)?\b|\bis:", prediction, re.IGNORECASE)
    for rest in (prediction[marker.end() :], prediction) if marker else (prediction,):
        if re.match(rf"\W*{re.escape(text)}(?!\w)(?!\W*(?:or|and)\b)", rest, re.IGNORECASE):
            return 1.0
        if named := re.match(
            r"\W*(?:option\W*)?([B-D]\b|A\b(?! (?!is\b|because\b)[a-z]))", rest
        ):  # "A man" is no option.
            return named[1] == letter
    return re.findall(r"\b([A-D])(?=\s*$|[.,:;)\]*`])", prediction)[:1] == [letter]


CORRECTED: dict[str, Rule] = {
    **PUBLISHED,
    **dict.fromkeys(("passkey", "number_string", "multi_key"), _digits),
    **dict.fromkeys(("code_debug", "longbook_choice_eng"), _choice),
    "kv_retrieval": _value,
    "math_find": _statistic,
    "code_run": _result,
    "longdialogue_qa_eng": _name,
}
