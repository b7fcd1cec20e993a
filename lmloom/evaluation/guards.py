"""A guard is an `evaluate_only` source that can stop a promotion. One that is too small would guard nothing."""

from collections.abc import Iterator, Mapping

from lmloom.params.schema import PublishSettings

LEAST_DOCUMENTS = 5


def too_small(documents: Mapping[str, int], settings: PublishSettings) -> Iterator[str]:
    """A sentence for each guard that cannot be judged, given the usable documents of each `evaluate_only` source."""
    for name, count in sorted(documents.items()):
        if count < LEAST_DOCUMENTS and name not in settings.ignore_sources:
            yield f"the guard `{name}` needs {LEAST_DOCUMENTS} usable documents, and has {count}"
