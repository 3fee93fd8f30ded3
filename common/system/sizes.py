"""Sizes in bytes, as people write them."""

import math
import re

from .errors import UserError

_UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}


def parse_size(text: str, flag: str = "--target_size") -> int:
    found = re.fullmatch(r"\s*(\d{0,15}\.?\d{1,15})\s*([A-Z]+)\s*", text.upper())
    if not found or found[2] not in _UNITS:
        raise UserError(f"{flag} {text} is no size. Give a number with its unit, such as 4.5GB, 90MB or 7GiB.")
    return int(float(found[1]) * _UNITS[found[2]])


def roughly(count: float) -> str:
    """Write an amount of memory or disk to three digits, such as 24.3 GB."""
    unit = next((unit for unit in ("TB", "GB", "MB") if count >= 0.9995 * _UNITS[unit]), "KB")
    amount = count / _UNITS[unit]
    return f"{amount:.3g} {unit}" if amount < 999 else f"{amount:,.0f} {unit}"


def as_size(count: int) -> str:
    """Write a size rounded up, so that the smallest size that a message names is itself possible."""
    unit = "GB" if count >= 10**9 else "MB" if count >= 10**6 else "KB"
    return f"{math.ceil(count * 100 / _UNITS[unit]) / 100:.2f}{unit}"
