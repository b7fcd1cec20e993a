"""Random sequences of train, promote, roll back, pin and clean, for two models that share a registry."""

import random

import pytest

import lmloom
from lmloom.flows.dvc import commands as dvc
from tests.evaluation.nights import save_one_layer_gpt2
from tests.projects import Project
from tests.registry.test_registry import publish
from tests.variants import variants

pytestmark = pytest.mark.slow
NAMES = ("loom", "other")
SEED = 11  # Its sequence has adapters, a pin, a rollback and bases from the other model.
STEPS = {"train": 10, "clean": 5, "promote": 1, "rollback": 2, "pin": 1, "name": 1}


class Team:
    """A project for each model, and the test's own account of what must stay."""

    def __init__(self, folder, base, seed):
        self.random, self.base, self.folder, self.location = random.Random(seed), base, folder, str(folder / "registry")
        shared = {"registry": self.location, "retention.versions": 1, "train.max_steps": 1}
        shared["split"] = {"validation": 0, "test": 0}  # Chance decides what is promoted, so nothing needs a score.
        self.projects = {name: Project.create(folder / name, base).set({"name": name, **shared}) for name in NAMES}
        self.registry = lmloom.Registry(self.projects["loom"].root)
        self.promotions = {name: [] for name in NAMES}
        self.pinned, self.named = set(), {}
        self.bases, self.adapters = {}, set()
        self.stored = []
        self.orphans = set()
        """Their base went when nothing had to keep it. A person may still choose them, and they must then load."""

    def protected(self):
        lines = [
            [each for each in dict.fromkeys(reversed(line)) if each in self.stored][:3]
            for line in self.promotions.values()
        ]
        return {*lines[0], *lines[1], *self.pinned, *self.named.values()}

    def needed(self):
        pending = [*self.protected(), *(self.bases[each] for each in self.protected() - self.orphans)]
        for each in pending:
            pending += [self.bases[each]] if each in self.adapters else []
        return set(pending) - {None}

    def run(self, steps, train):
        for step in self.random.choices(list(STEPS), list(STEPS.values()), k=steps):
            name, stored = self.random.choice(NAMES), self.stored
            own, line = [each for each in stored if each.startswith(name)], self.promotions[name]
            if step == "train" or not own:
                self._train(name, stored, train)
            elif step == "clean":
                self.clean(name)
            elif step == "promote":
                line.append(self.random.choice(own))
                self.registry.promote(line[-1])
            elif step == "rollback":
                if earlier := [each for each in line if each != line[-1] and each in stored]:
                    assert f"{name}@{self.registry.rollback(name)}" == earlier[-1]
                    del line[len(line) - line[::-1].index(earlier[-1]) :]
            elif step == "pin":
                self.pinned ^= {version := self.random.choice(own)}
                self.registry.pin(version, version in self.pinned)
            else:
                self.named[name] = self.random.choice(own)
                (self.projects[name].root / "later.yaml").write_text(f"model: {{base: 'registry:{self.named[name]}'}}")
                self.clean(name)  # This tells the other model's cleaning, which cannot read these params.

    def clean(self, name):
        needed = self.needed()
        lmloom.clean(self.projects[name].root)
        self.stored = [f"{row['name']}@{row['version']}" for row in self.registry.versions()]
        assert needed <= set(self.stored)
        self.orphans = {each for each in self.stored if self.bases[each] not in (None, *self.stored)}

    def _train(self, name, stored, train):
        base = self.random.choice([None, *stored[-2:], *(each[-1] for each in self.promotions.values() if each)])
        is_adapter = base is not None and self.random.random() < 0.25
        number, is_promoted = train(self, name, base, is_adapter, self.random.random() < 0.6)
        self.bases[version := f"{name}@{number}"] = base
        self.stored = sorted([*stored, version], key=lambda each: each.partition("@")[0])  # As the registry lists them.
        self.adapters |= {version} if is_adapter else set()
        self.promotions[name] += [version] * is_promoted


@pytest.fixture(autouse=True)
def _without_dvc(monkeypatch):
    monkeypatch.setattr(dvc, "unused", lambda *arguments: [])


def stand_in(team, name, base, is_adapter, promoted):
    lineage = {"base": base and {"reference": f"registry:{base}"}, "adapter_base": f"registry:{base}" * is_adapter}
    options = {"verdict": {"promoted": promoted}, "is_adapter": is_adapter, **lineage}
    return publish(team.location, team.folder, str(len(team.bases)), name, team.registry.store, **options), promoted


def tiny_model(team, name, base, is_adapter, promoted):
    settings = {
        "seed": len(team.bases),
        "model.base": f"registry:{base}" if base else str(team.base),
        "model.lora": {"export": "adapter", "fresh": True} if is_adapter else None,
        "publish.promote": "always" if promoted else "never",
    }
    verdict = team.projects[name].set(settings).stages().metrics("publish")
    if promoted and not verdict["promoted"]:  # It waits for a person, after a rollback.
        team.registry.promote(f"{name}@{verdict['version']}")
    return verdict["version"], promoted


@pytest.mark.parametrize("seed", [0, *variants(1)])
def test_what_is_protected_stays_whole_through_long_sequences(tmp_path, seed):
    team = Team(tmp_path, "base", seed)
    team.run(80, stand_in)
    assert not any(team.registry.verify().values())
    assert len(team.stored) < 0.8 * len(team.bases)


@pytest.mark.usefixtures("in_process")
def test_what_is_protected_still_loads_and_reproduces(tmp_path):
    team = Team(tmp_path, save_one_layer_gpt2(tmp_path / "gpt2"), SEED)
    team.run(24, tiny_model)
    for name in NAMES:
        team.clean(name)
    root, protected = team.projects["loom"].root, team.protected() - team.orphans
    assert len(team.stored) < len(team.bases)
    assert any(team.bases[each] and team.bases[each][0] != each[0] for each in protected), "one is from the other model"
    for version in sorted(team.needed()):
        assert lmloom.load(version, project=root)[0].num_parameters()
    for version in sorted(protected):
        assert lmloom.reproduce(version, project=root)["identical"]
