"""The metrics of an answer's words, and what more can be said where the references are labels."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

from lmloom.evaluation.answers.questions import Answer
from lmloom.evaluation.metrics.metric import Prompt

_LABEL_BYTES, _LABEL_WORDS = 60, 5
_NO_LABEL = "(no label)"


def stops(prompt: Prompt, reference: Answer, answer: Answer) -> float:
    return answer.has_stopped


def exact_match(prompt: Prompt, reference: Answer, answer: Answer) -> float | None:
    return None if reference.calls else _plain(str(answer)) == _plain(reference.text)


def chrf(prompt: Prompt, reference: Answer, answer: Answer) -> float | None:
    return None if reference.calls else _chrf().sentence_score(str(answer), [reference.text]).score / 100


def are_short(references: Sequence[str]) -> bool:
    """Whether the references are so short, or repeat so often, that an answer can be expected to equal them."""
    short = sum(len(each.encode()) <= _LABEL_BYTES and len(each.split()) <= _LABEL_WORDS for each in references)
    return short >= 0.9 * len(references) or 4 * len(set(map(_plain, references))) <= len(references)


def are_labels(references: Sequence[str]) -> bool:
    return are_short(references) and len(set(map(_plain, references))) < 0.8 * len(references)


def macro_f1(references: Sequence[str], answers: Sequence[str]) -> float:
    """The mean over the references' labels. An answer that is no such label is only a miss."""
    wanted, given = (list(map(_plain, each)) for each in (references, answers))
    hits, uses = Counter(a for a, b in zip(wanted, given, strict=True) if a == b), Counter(wanted + given)
    return fmean(2 * hits[label] / uses[label] for label in dict.fromkeys(wanted))


def confusions(references: Sequence[str], answers: Sequence[str]) -> list[dict[str, object]]:
    """The wrong answers, the commonest first. Those that are no label count as one."""
    labels = {_plain(each): each for each in references}
    pairs = ((labels[_plain(a)], labels.get(_plain(b), _NO_LABEL)) for a, b in zip(references, answers, strict=True))
    return [{"reference": a, "answer": b, "records": count} for (a, b), count in Counter(pairs).most_common() if a != b]


def _plain(text: str) -> str:
    return text.strip().casefold()


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
