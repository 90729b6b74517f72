"""Tells a mistyped operator (gemm.mmm, atention.decode) from a sibling of a known one (gemm.bmm, quantization.fp4)."""

from __future__ import annotations

import re


def is_slip(typed: str, known: str, *, builtins_loaded: bool) -> bool:
    """Whether the lower-case `family.mode` in `typed` is most likely `known` with one slip of the fingers."""
    typed_words, known_words = re.findall(r"[^\W_]+", typed), re.findall(r"[^\W_]+", known)
    if "".join(typed_words) == "".join(known_words):
        return True
    if len(typed_words) != len(known_words):
        return False
    (wrong, right), *more = [pair for pair in zip(typed_words, known_words, strict=True) if pair[0] != pair[1]]
    if more or re.findall(r"\d", wrong) != re.findall(r"\d", right):
        return False
    if _without_repeats(wrong) == _without_repeats(right):
        return True
    # Siblings differ by one letter only in the short words of a mode: mm and bmm, mha and mla, topk and topp.
    # Those are judged once the built-in kernels, which bring such siblings with them, are all there.
    shortest = 2 if builtins_loaded else 4 if typed_words[0] != known_words[0] else 5
    return len(right) >= shortest and _one_edit_apart(wrong, right)


def _without_repeats(word: str) -> str:
    return re.sub(r"([a-z])\1+", r"\1", word)


def _one_edit_apart(first: str, second: str) -> bool:
    """One letter added, dropped or replaced, or two neighbours swapped."""
    start = next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
    first, second = first[start:], second[start:]
    return first[1:] in (second, second[1:]) or first == second[1:] or first[1::-1] + first[2:] == second
