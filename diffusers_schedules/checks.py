"""Argument checks whose messages name the argument and the cure."""

import difflib
import math
import numbers
from collections.abc import Iterable


def check_number(name: str, value: object, above: float = -math.inf, below: float = math.inf) -> None:
    """Require a finite number strictly between the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not above < float(value) < below:
        bounds = [f"{word} {bound:g}" for word, bound in [("above", above), ("below", below)] if math.isfinite(bound)]
        raise ValueError(f"`{name}` is {value!r}; pass a finite number {' and '.join(bounds)}".rstrip() + ".")


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    """Require a whole number within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"from {least} to {most:,}" if math.isfinite(most) else f"of at least {least}"
        raise ValueError(f"`{name}` is {value!r}; pass a whole number {bounds}.")


def check_below(low_name: str, low: float, high_name: str, high: float) -> None:
    if not low < high:
        raise ValueError(f"`{low_name}` ({low}) must be below `{high_name}` ({high}); lower one or raise the other.")


def suggestion(name: object, known: Iterable[str]) -> str:
    """The nearest known name, or all of them when none is near."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known) or '(none)'}."


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {suggestion(value, map(str, choices))}")


def check_keywords(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = set(known)
    for keyword in given:
        if keyword not in known:
            raise ValueError(f"{owner} has no argument `{keyword}`. {suggestion(keyword, known)}")
