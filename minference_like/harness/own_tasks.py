"""Tasks of the user's own: their names, and the rules that score them."""

import json
import numbers
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from ..errors import InputError, OptionError
from .rules import english_f1, listed

Rule = Callable[[str, Any], Any]
_CJK = "\u2e80-\u9fff\uac00-\ud7af"  # Written without spaces, so each character counts as a word.
_WORD = re.compile(rf"[{_CJK}]|(?:(?<!\w)-)?\d+(?:[.,]\d+)*(?![^\W{_CJK}])|[^\W{_CJK}]+")


def _words(text: object) -> str:
    """In lower case and between spaces, without punctuation. A number keeps its sign and its decimals."""
    return f" {' '.join(_WORD.findall(unicodedata.normalize('NFKC', str(text)).casefold()))} "


RULES: dict[str, Rule] = {
    "contains": lambda prediction, answer: any(_words(x) in _words(prediction) for x in listed(answer)),
    "exact": lambda prediction, answer: any(_words(x) == _words(prediction) for x in listed(answer)),
    "f1": lambda prediction, answer: english_f1(prediction, list(map(str, listed(answer)))),
}


def check_rule(rule: object) -> None:
    if not callable(rule) and not (isinstance(rule, str) and rule in RULES):
        raise OptionError(
            f"score={rule!r} is unknown. Choose from {', '.join(RULES)}, or pass a function of a prediction and its "
            "answer that returns a number from 0 to 1."
        )


def name_of(rule: str | Rule) -> str:
    return rule if isinstance(rule, str) else f"function {getattr(rule, '__name__', type(rule).__name__)}"


def check_answer(rule: str | Rule, answer: Any) -> None:
    try:
        json.dumps(answer)
    except (TypeError, ValueError) as error:
        raise InputError(f"The answer cannot be stored as JSON ({error}). Use texts, numbers or lists.") from None
    comparable = [isinstance(x, str | int | float) and _words(x).strip() for x in listed(answer)]
    if isinstance(rule, str) and not (comparable and all(comparable)):
        raise InputError(
            f"The rule {rule} cannot compare with {answer!r:.60}. Give words or a number, or a list of right answers."
        )


def checked_score(score: object, where: str) -> float:
    score = score.item() if hasattr(score, "item") else score
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise InputError(
            f"{where}: its score is {score!r:.40}, not a number from 0 to 1. Run evaluate again with a rule that gives "
            "one. The predictions are kept."
        )
    return float(score)
