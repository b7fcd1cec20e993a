import pytest

from lmloom.base.errors import UserError
from lmloom.params.schema import EvaluateSettings
from lmloom.params.validate import validate


def test_a_caller_chooses_what_a_key_is_called():
    with pytest.raises(UserError, match=r"^--max-length: expected a whole number \(at least 2\), not 1\.$"):
        validate(EvaluateSettings, {"max_length": 1}, name=lambda key: "--" + key[-1].replace("_", "-"))
