"""Whether a field named `label` judges each answer, or names a class. Only the whole source can tell."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lmloom.data.fields import truth

_TRUE_OR_FALSE, _WORD, _OTHER = "true or false", "another yes or no", "other"


@dataclass
class Labels:
    """The sorts of value that a source's `label` fields hold."""

    sorts: set[str] = field(default_factory=set)
    differs_from_answer: bool = False

    def add(self, label: Any, answer: str) -> None:
        verdict, text = truth(label), str(label).strip().lower().removesuffix(".0")
        if verdict is None:
            self.sorts.add(_OTHER)
        else:
            self.sorts.add(text if text in ("-1", "0", "1") else _TRUE_OR_FALSE if text in ("true", "false") else _WORD)
            self.differs_from_answer |= truth(answer.strip().rstrip(".")) is not verdict

    def update(self, other: "Labels") -> None:
        self.sorts |= other.sorts
        self.differs_from_answer |= other.differs_from_answer

    def meaning(self) -> Literal["verdict", "class", "unclear"]:
        """Says what the labels are. With no yes or no among them they count as `verdict`, which changes no record."""
        if self.sorts <= {_OTHER}:
            return "verdict"
        if not self.differs_from_answer:
            return "class"
        if _OTHER in self.sorts or self.sorts >= {"-1", "0", "1"}:
            return "unclear" if _TRUE_OR_FALSE in self.sorts else "class"
        return "unclear" if self.sorts & {"-1", "0"} and _TRUE_OR_FALSE not in self.sorts else "verdict"
