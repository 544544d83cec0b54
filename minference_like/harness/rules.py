"""The scoring rules that reproduce the published scores, faults included. Each gives 0 to 1 for one prediction."""

import functools
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from ..utils.versions import require

Rule = Callable[[str, Any], float]
_MARKS = "\n\"'.,?!{}"
_CHINESE_MARKS = re.compile(
    "[\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3001-\u3003\u300b-\u3011\u3014-\u301f\u3030\u303e\u303f\ufe4f"
    "\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]"
)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def first(truth: Any) -> Any:
    return truth[0] if isinstance(truth, list) else truth


def listed(truth: Any) -> list[Any]:
    return truth if isinstance(truth, list) else [truth]


def is_truth(task: str, truth: Any) -> bool:
    """Whether a ground truth has the JSON type that the task's rule compares with."""
    values = listed(truth)
    if task == "math_calc":
        values = listed(values[0] if values and isinstance(values[0], list) else values)
    if task in ("code_debug", "longbook_choice_eng", "math_calc") and not isinstance(truth, list):
        return False
    kind = int | float if task in ("math_find", "math_calc", "code_run") else str
    fewest = 2 if task in ("code_debug", "longbook_choice_eng") else 1
    return len(values) >= fewest and all(isinstance(value, kind) for value in values)


def _blank(text: str, pieces: Iterable[str]) -> str:
    return functools.reduce(lambda done, piece: done.replace(piece, " "), pieces, text)


def _after_marker(text: str, markers: Iterable[str], truth: list[str]) -> bool | None:
    """Whether the truth follows the first of `markers` that occurs; None if none does."""
    text = re.sub(" +", " ", text)
    marker = next((marker for marker in markers if marker in text), None)
    return None if marker is None else text.partition(marker)[2][1:].startswith(tuple(truth))


def _digits(prediction: str, truth: Any) -> float:
    return re.findall("[0-9]+", prediction)[:1] == [first(truth)]


def _value(prediction: str, truth: Any) -> float:
    return first(truth) in _blank(prediction, [*_MARKS, ":", "</s>", "The", "To"]).split()


def _statistic(prediction: str, truth: Any) -> float:
    found, wanted = re.search(r"\d+(\.\d+)?", prediction), first(truth)
    return found is not None and (float(found[0]) // 1 if isinstance(wanted, int) else float(found[0])) == wanted


def _running_values(prediction: str, truth: Any) -> float:
    wanted = truth[0] if isinstance(truth[0], list) else truth
    found = (run.lstrip("0") or "0" for run in re.findall("[0-9]+", prediction))
    agree = [a == str(int(b)) for a, b in zip(found, wanted, strict=False)]
    return [*agree, False].index(False) / len(wanted)


def _result(prediction: str, truth: Any) -> float:
    wanted = first(truth)
    try:
        return bool(int(_blank(prediction, "\n`.'\":").split()[-1]) == wanted)
    except (IndexError, ValueError):
        return 0.0


def _name(prediction: str, truth: Any) -> float:
    return first(truth) in _blank(prediction, _MARKS + ":").upper().split()


def _broken_function(prediction: str, truth: Any) -> float:
    text = prediction.strip()
    if text.startswith((f"{truth[1]}.", f"{truth[1]}:")):
        return 1.0
    return bool(_after_marker(_blank(text, [*"\n`'\"-*", "Option", "option"]), ("answer is:", "is:", "answer:"), truth))


def _choice(prediction: str, truth: Any) -> float:
    text, truth = prediction.strip(), listed(truth)
    if not text or text[0] in "ABCD":
        return bool(text) and text[0] in truth
    if text in truth:
        return 1.0
    text = _blank(text, _MARKS)
    if (verdict := _after_marker(text, ("answer is:", "answer:", "answer is", "option is"), truth)) is not None:
        return verdict
    return next((word in truth for word in text.split() if word in "ABCD"), False)


def _best_f1(tokens: Callable[[str], list[str]], prediction: str, truth: Any) -> float:
    ours = Counter(tokens(prediction.lower().translate(_NO_PUNCTUATION)))
    answers = [Counter(tokens(answer.lower().translate(_NO_PUNCTUATION))) for answer in listed(truth)]
    return max(2 * (ours & theirs).total() / max(1, ours.total() + theirs.total()) for theirs in answers)


def _english(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _chinese(text: str) -> list[str]:
    return list("".join(_CHINESE_MARKS.sub("", text).split()))


@functools.cache
def rouge() -> Any:
    return require("rouge_score.rouge_scorer", "eval").RougeScorer(["rougeLsum"])


def _summary(prediction: str, truth: Any) -> float:
    return float(max(rouge().score(reference, prediction)["rougeLsum"].fmeasure for reference in listed(truth)))


def _share_named(prediction: str, truth: Any) -> float:
    return len(set(listed(truth)) & set(re.findall(r"\w+", prediction))) / len(set(listed(truth)))


PUBLISHED: dict[str, Rule] = {
    "passkey": _digits,
    "number_string": _digits,
    "kv_retrieval": _value,
    "math_find": _statistic,
    "math_calc": _running_values,
    "code_run": _result,
    "longdialogue_qa_eng": _name,
    "code_debug": _broken_function,
    "longbook_choice_eng": _choice,
    "longbook_qa_eng": functools.partial(_best_f1, _english),
    "longbook_qa_chn": functools.partial(_best_f1, _chinese),
    "longbook_sum_eng": _summary,
    "multi_key": _digits,
    "multi_value": _share_named,
    "variable_tracking": _share_named,
}
