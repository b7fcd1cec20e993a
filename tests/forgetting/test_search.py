"""How a search counts the records that it finds in a source."""

import io

import pytest

from lmloom.base.workspace import Workspace
from lmloom.data.containers.jsons import json_lines
from lmloom.data.reading import Reading
from lmloom.data.search import search
from lmloom.data.sources.mongo import _Documents
from lmloom.operations.forgetting.request import ForgetRequest
from lmloom.params.sources import SourceSettings


@pytest.mark.parametrize("rest", ['"text": "Sound."}', '"messages": 3}', '"text": "Cut'])
def test_a_document_counts_once_whether_it_is_kept_rejected_or_unreadable(tmp_path, rest):
    reading = Reading("notes", SourceSettings(path="dump"), Workspace.at(tmp_path), 1000, print)
    chunks = json_lines(io.StringIO(f'{{"_id":"a1",{rest}\n'), "", 1000, _Documents)
    request = ForgetRequest(["a1"], [], ["notes"], anywhere=True)
    for hit in search(reading, chunks, request.named):
        request.add(hit)
    assert request.counts() == {"notes": 1}
