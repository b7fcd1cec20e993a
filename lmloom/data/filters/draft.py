"""A record on its way through the filters."""

from functools import cached_property
from typing import Any

from lmloom.data.formats import Shapes
from lmloom.data.records import Content


class Draft:
    """A record whose content is read on first use, so that a field test can drop a record that has no content."""

    def __init__(self, value: Any, shapes: Shapes) -> None:
        self.shapes = shapes
        self.row = shapes.as_row(value)
        self.original: Content | None = None
        """The content before any filter, which decides the split. None if only a filter could make sense of it."""
        self.redacted: list[str] = []

    @cached_property
    def content(self) -> Content:
        self.original = self.shapes.content(self.row)
        return self.original
