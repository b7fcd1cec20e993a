"""Lines up text for a terminal."""

from collections.abc import Mapping, Sequence


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a line for each row, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def labelled(texts: Mapping[str, str]) -> str:
    """Returns a line for each text, after its label."""
    return "\n".join(f"{label:<16} {text}" for label, text in texts.items())
