from pathlib import Path

import pytest

from lmloom.base.errors import UserError
from lmloom.flows.workspace import check_run


@pytest.fixture
def root(project):
    (project.root / ".dvc").mkdir()
    (project.root / "dvc.yaml").touch()
    return project.set({"publish.promote": "always"}).root


@pytest.mark.parametrize(
    ("options", "own_workspace", "promote"),
    [
        ({}, False, "always"),
        ({"name": "nightly"}, True, "always"),
        ({"params_file": Path("params.yaml")}, True, "always"),
        ({"overrides": {"seed": 1}}, True, "never"),
        ({"overrides": {"seed": 1, "publish.promote": "gate"}}, True, "gate"),
    ],
)
def test_an_experiment_promotes_only_if_it_says_so_itself(root, options, own_workspace, promote):
    plan = check_run(root, **options)
    assert (plan.workspace.root.parent == root / "runs", plan.params.publish.promote) == (own_workspace, promote)
    assert check_run(root, **options).workspace == plan.workspace


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": "../out"}, "only letters"), ({"until": "trian"}, "`train`"), ({"resume": True}, "no snapshot")],
)
def test_a_bad_option_is_refused_before_anything_is_written(root, options, message):
    with pytest.raises(UserError, match=message):
        check_run(root, **options)
    assert not (root / "runs").exists()


@pytest.mark.slow
def test_a_typo_ends_the_command_with_status_two_and_starts_nothing(project):
    output = project.call("lmloom", "run", "--set", "train.lerning_rate=1", status=2)
    assert "Did you mean `learning_rate`" in output
    assert not project.artifacts.exists()
