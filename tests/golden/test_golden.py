"""A stage reruns after an upgrade only if its version was raised, so one version must always give one result."""

import json

import pytest

from lmloom.stored.stages import STAGE_VERSIONS
from tests.golden.make import CASES, GOLDEN, outputs

FIX = (
    "If that is meant, raise its version in lmloom/stored/stages.py, and that of each later stage whose figures move "
    "with it. Then run: python -m tests.golden.make"
)


@pytest.mark.parametrize("case", CASES)
def test_each_stage_gives_the_result_of_its_version(tmp_path, in_process, case):
    golden, found = json.loads(GOLDEN.read_text()), outputs(tmp_path, CASES[case])
    assert {stage: each["version"] for stage, each in golden.items()} == STAGE_VERSIONS
    for stage in STAGE_VERSIONS:
        wanted = golden[stage][case]
        is_exact = stage in ("ingest", "tokenize")
        assert found[stage] == (wanted if is_exact else pytest.approx(wanted, rel=1e-4)), (
            f"{stage} gives another result. {FIX}"
        )
