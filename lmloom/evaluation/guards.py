"""A guard is an `evaluate_only` source that can stop a promotion. A tiny guard would guard nothing."""

from collections.abc import Iterator, Mapping

from lmloom.base.events import Events
from lmloom.params.schema import PublishSettings

LEAST_DOCUMENTS = 5


def too_small(documents: Mapping[str, int], settings: PublishSettings) -> Iterator[str]:
    """A sentence for each guard that cannot be judged, given the usable documents of each `evaluate_only` source."""
    for name, count in sorted(documents.items()):
        if count < LEAST_DOCUMENTS and name not in settings.ignore_sources:
            yield f"the guard `{name}` needs {LEAST_DOCUMENTS} usable documents, and has {count}"


def require_large_enough(documents: Mapping[str, int], settings: PublishSettings, events: Events) -> None:
    """Stops a run whose model could not pass the gate, before its hours of training."""
    for fault in too_small(documents, settings) if settings.promote == "gate" else ():
        message = (
            f"sources: {fault}. Give it more records or, to only report its figures, name it in publish.ignore_sources."
        )
        events.refuse(message, public=message)
