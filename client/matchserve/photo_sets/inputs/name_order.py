"""Sorts names as a person would: frame2 before frame10, 9.85 before 9.9, and v1.2 before v1.10."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

NUMBER = re.compile(r"(\d+(?:\.\d+)*)")
VERSION_MARK = re.compile(r"(?<![a-z])(v|ver|version|rev)[ _.-]?$")


def in_natural_order(names: Sequence[str]) -> list[str]:
    # In each part of a path, text and numbers alternate, starting with text.
    split = {name: [NUMBER.split(part) for part in name.casefold().split("/")] for name in names}
    fractions = defaultdict[str, set[str]](set)
    for runs in (runs for parts in split.values() for runs in parts):
        for before, number in zip(runs[::2], runs[1::2], strict=False):
            if number.count(".") == 1:
                fractions[before].add(number.partition(".")[2])
    counters = {before for before, digits in fractions.items() if VERSION_MARK.search(before) or _are_counts(digits)}

    def value(before: str, number: str) -> list[Decimal]:
        whole, *rest = number.split(".")
        is_decimal = len(rest) == 1 and before not in counters
        return [Decimal(whole), *map(Decimal, [f"0.{rest[0]}"] if is_decimal else rest)]

    def key(runs: Sequence[str]) -> list[str | list[Decimal]]:
        return [value(runs[index - 1], run) if index % 2 else run for index, run in enumerate(runs)]

    return sorted(names, key=lambda name: (list(map(key, split[name])), name))


def _are_counts(fractions: set[str]) -> bool:
    """Nothing prints both 1.9 and 1.10 as decimals, and nothing counts 1.05."""
    long = [digits for digits in fractions if len(digits) > 1]
    return any(digits.endswith("0") for digits in long) and not any(digits.startswith("0") for digits in long)
