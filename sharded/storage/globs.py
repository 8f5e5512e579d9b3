"""Finds the files that a glob matches, in the order of the numbers in their names."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from sharded.storage.sniff import is_url, path_text

_APART = r"(?<![^\W_])"
_DIGITS = r"\d+(?:\.\d+)*"
# Without a sign, the `e` of s1e2 is no exponent.
_UNSIGNED = rf"\d+(?:\.\d+)?[eE][-+]\d{{1,3}}(?!\d)|{_APART}\d+(?:\.\d+)?[eE]\d{{1,2}}(?![^\W_])|{_DIGITS}"
NUMBER = re.compile(rf"((?:{_APART}[-+])?(?:{_UNSIGNED}))")
"""A hyphen after a letter or a digit only separates, as in day-1 and 2020-01."""
SIGNED_NUMBER = re.compile(rf"((?:(?<!\d)[-+])?(?:{_UNSIGNED}))")
"""For names that are alike only if such a hyphen is a sign, as in t-1 and t0."""


def matches(path: Any) -> list[str]:
    """The path itself, unless it is a glob. A file whose name only looks like one comes first."""
    pattern = path_text(path)
    if is_url(pattern) or not re.search(r"[*?\[]", pattern) or os.path.lexists(pattern):
        return [pattern]
    if not (found := glob.glob(pattern, recursive=True)):
        raise FileNotFoundError(f"no file matches {pattern}")
    return in_order(found, os.sep)


def in_order(paths: Collection[str], separator: str) -> list[str]:
    """Folder by folder, and with numbers by their value."""
    found = [name.split(separator) for name in set(paths)]
    levels = (_in_order(set(level)) for level in zip_longest(*found, fillvalue=""))
    ranks = [{name: rank for rank, name in enumerate(level)} for level in levels]
    found.sort(key=lambda parts: [rank[part] for rank, part in zip(ranks, parts)])
    return list(map(separator.join, found))


def _in_order(names: Collection[str]) -> list[str]:
    for number in (NUMBER, SIGNED_NUMBER):
        if len({number.sub("0", name) for name in names}) == 1:
            return _by_numbers(names, number)
    if len({re.sub(r"[^\W_]", "0", name) for name in names}) == 1:  # fields of one width, such as hexadecimal ones
        return sorted(names)
    return _by_numbers(names, NUMBER)


def _by_numbers(names: Collection[str], number: re.Pattern[str]) -> list[str]:
    fields = {name: re.findall(r"(?s)(.*?)\0(.*?)\0", number.sub("\0\\1\0", name) + "\0\0") for name in names}
    series = defaultdict(list)
    for name in names:
        for place, (text, digits) in enumerate(fields[name]):
            series[place, text].append(digits)
    is_version = {(place, text): _are_versions(text, numbers) for (place, text), numbers in series.items()}

    def key(name: str) -> list[tuple[str, list[Decimal]]]:
        # The 0 puts a number where its digits would sort among letters.
        return [
            (text + "0", [*map(Decimal, digits.split(".") if is_version[place, text] else [digits])])
            if digits
            else (text, [])
            for place, (text, digits) in enumerate(fields[name])
        ]

    return sorted(sorted(names), key=key)


def _are_versions(prefix: str, numbers: list[str]) -> bool:
    """Whether dots separate integers, so that 1.10 follows 1.9."""
    if any(number.count(".") > 1 for number in numbers):
        return True
    fractions = [number.partition(".")[2] for number in numbers if "." in number]
    long = [fraction for fraction in fractions if len(fraction) > 1]
    if any(re.search("[-+eE]", number) for number in numbers) or any(fraction[0] == "0" for fraction in long):
        return False
    # Fractions are printed with one width, or else without trailing zeros.
    is_counter = len(set(map(len, fractions))) > 1 and any(fraction[-1] == "0" for fraction in long)
    return is_counter or bool(re.search(rf"{_APART}(v|ver|version)[-_]?$", prefix, re.IGNORECASE))
