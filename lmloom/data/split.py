"""Assigns a record to a split by a hash of its key alone, so that it stays there as the data changes."""

import hashlib

from lmloom.params.schema import SplitSettings


def split_of(key: str, shares: SplitSettings) -> str:
    """Test takes the low end of the range and validation the high end, so neither's share moves the other."""
    point = int.from_bytes(hashlib.sha256(key.encode()).digest()[:6], "big") / 2**48
    if point < shares.test:
        return "test"
    return "validation" if point >= 1 - shares.validation else "train"
