"""Seeded look-alikes of the generated tasks, and three needle tasks that expose sparse attention.

Example i is the same however many examples are asked for, so that a run can be extended.
"""

import json
import random
import statistics
import string
import uuid
from collections.abc import Callable
from typing import Any

from ..errors import OptionError
from ..utils.settings import check_int

Record = dict[str, Any]
MOST_TOKENS = 10 * 2**20
COUNT = 50  # Examples of a task, unless a number is asked for.
_FILLER = "The river runs slowly. The hills are far away. The road is dry. A bird flies past. The day goes on."
_NAMES = ["harbour", "museum", "bakery", "library", "orchard", "station", "theatre", "vineyard"]
_STATISTICS = [f"{rank}{end} number" for end in ("largest", "smallest") for rank in ("", "second-", "third-")] + [
    "median"
]


def depth_of(index: int) -> float:
    """Depths that are spread evenly after any number of examples."""
    return (0.5 + index * 0.6180339887498949) % 1


def _buried(size: int, needles: list[tuple[float, str]]) -> str:
    lines = [_FILLER] * size
    for depth, needle in sorted(needles, reverse=True):
        lines.insert(round(depth * size), needle)
    return "\n".join(lines)


def _code(rng: random.Random) -> str:
    return "".join(rng.choices(string.digits, k=5))


def _passkey(rng: random.Random, size: int, index: int, depth: float) -> Record:
    key = _code(rng)
    needle = f"The pass key is {key}. Keep it in mind: the pass key is {key}."
    return {"context": _buried(size, [(depth, needle)]), "input": "What is the pass key?", "answer": [key]}


def _number_string(rng: random.Random, size: int, index: int, depth: float) -> Record:
    key = _code(rng)
    for _ in range(5):
        at = rng.randrange(len(key))
        key = key[: at + 1] + key[at:]
    needle = f"The secret digits are {key}. Keep them in mind: the secret digits are {key}."
    return {"context": _buried(size, [(depth, needle)]), "input": "What are the secret digits?", "answer": [key]}


def _kv_retrieval(rng: random.Random, size: int, index: int, depth: float) -> Record:
    pairs = [[str(uuid.UUID(int=rng.getrandbits(128), version=4)) for _ in range(2)] for _ in range(size)]
    key, value = pairs[min(int(depth * size), size - 1)]
    return {
        "context": f"JSON data:\n{json.dumps(dict(pairs))}",
        "input": f'Key: "{key}"\nThe value of that key is',
        "answer": [value],
    }


def _math_find(rng: random.Random, size: int, index: int, depth: float) -> Record:
    kind = index % len(_STATISTICS)
    lower_top = kind < 3 or (kind == 6 and rng.random() < 0.5)
    low, high = (0, rng.randint(79, 99)) if lower_top else (rng.randint(0, 19), 99)
    numbers = rng.sample(range(low, high + 1), 3) + [rng.randint(low, high) for _ in range(size)]
    answer = statistics.median(numbers) if kind == 6 else sorted(set(numbers), reverse=kind < 3)[kind % 3]
    return {
        "context": str(numbers),
        "input": f"Reply with one number only. The {_STATISTICS[kind]} of the list is",
        "answer": [answer],
    }


def _math_calc(rng: random.Random, size: int, index: int, depth: float) -> Record:
    value = rng.randint(0, 99)
    terms, values = [str(value)], []
    for _ in range(size):
        adds = rng.random() < 0.5
        operand = rng.randint(0, 99 - value if adds else value)
        value += operand if adds else -operand
        terms.append(f"{'+' if adds else '-'} {operand}")
        values.append(value)
    return {"context": " ".join(terms), "input": "", "answer": [values]}


def _code_run(rng: random.Random, size: int, index: int, depth: float) -> Record:
    levels = 2 + 2 * (index % 5)
    count = levels * -(-size // levels)
    ids = rng.sample(range(1, 2 * count + 1), count)
    layers = [ids[level::levels] for level in range(levels)]
    calls = {
        name: (rng.choice(below) if below else None, rng.randint(-12, 17))
        for layer, below in zip(layers, [*layers[1:], []], strict=True)
        for name in layer
    }
    functions = [
        f"def func_{name}(x):\n    return {f'func_{callee}(x)' if callee else 'x'}"
        + (f" {'+' if step > 0 else '-'} {abs(step)}" if step else "")
        for name, (callee, step) in sorted(calls.items())
    ]
    start, argument = rng.choice(layers[0]), rng.randint(-10, 10)
    name, value = start, argument
    while name:
        name, value = calls[name][0] or 0, value + calls[name][1]
    return {
        "context": "\n\n".join(["# Module chain.py", *functions]),
        "input": f"What is func_{start}({argument})?",
        "answer": [value],
    }


def _multi_key(rng: random.Random, size: int, index: int, depth: float) -> Record:
    facts = [(depth if not at else rng.random(), name, _code(rng)) for at, name in enumerate(rng.sample(_NAMES, 4))]
    context = _buried(size, [(place, f"The pass key of the {name} is {key}.") for place, name, key in facts])
    return {"context": context, "input": f"What is the pass key of the {facts[0][1]}?", "answer": [facts[0][2]]}


def _multi_value(rng: random.Random, size: int, index: int, depth: float) -> Record:
    name, keys = rng.choice(_NAMES), [_code(rng) for _ in range(4)]
    context = _buried(
        size, [((depth + at / 4) % 1, f"One pass key of the {name} is {key}.") for at, key in enumerate(keys)]
    )
    return {"context": context, "input": f"List all four pass keys of the {name}.", "answer": keys}


def _variable_tracking(rng: random.Random, size: int, index: int, depth: float) -> Record:
    needles, chains = [], []
    for _ in range(2):  # The second chain is a decoy.
        chain = [_code(rng), *("".join(rng.choices(string.ascii_uppercase, k=4)) for _ in range(4))]
        places = sorted(rng.random() for _ in range(4))
        needles += [
            (place, f"Set {name} = {source}.") for place, source, name in zip(places, chain, chain[1:], strict=False)
        ]
        chains.append(chain)
    return {
        "context": _buried(size, needles),
        "input": f"Name all four variables that end up as {chains[0][0]}.",
        "answer": chains[0][1:],
    }


_BUILDERS = {
    "passkey": _passkey, "number_string": _number_string, "kv_retrieval": _kv_retrieval, "math_find": _math_find,
    "math_calc": _math_calc, "code_run": _code_run, "multi_key": _multi_key, "multi_value": _multi_value,
    "variable_tracking": _variable_tracking,
}  # fmt: skip


def check_length(name: str, tokens: int) -> None:
    check_int(f"For a synthetic prompt, {name}", tokens, 4, MOST_TOKENS)


def example(
    task: str, index: int, seed: int, budget: int, tokens: Callable[[Record], int], depth: float | None = None
) -> Record:
    """About the largest example whose prompt, as `tokens` measures it, is within `budget`: nothing needs cutting."""

    def build(size: int) -> Record:
        return _BUILDERS[task](
            random.Random(f"{task} {seed} {index}"), size, index, depth_of(index) if depth is None else depth
        )

    if (least := tokens(build(1))) > budget:
        raise OptionError(
            f"The shortest synthetic {task} prompt has {least} tokens, and there is room for "
            f"{budget}. Raise max_seq_length."
        )
    size, found = 41, tokens(build(41))
    for _ in range(2):  # A second measurement, at full size, corrects the estimate of the cost of a unit.
        size = max(1, 1 + (size - 1) * (budget - least) // max(1, found - least))
        found = tokens(build(size))
    while found > budget:
        size = max(1, min(size - 1, size * budget // found))
        found = tokens(build(size))
    return build(size)
