import pytest

METHODS = """
import os, torch, harness
from support import NearestMean

class Looping(NearestMean):
    def fit(self, task):
        super().fit(task)
        drift = torch.zeros(1)
        for _ in harness.steps(1000, keep=self.list_state(drift)):
            drift += torch.rand(1)
            self.means += drift
    def list_state(self, drift):
        return [drift]

class OmitsState(Looping):
    def list_state(self, drift):
        return []

class KnownOnly(NearestMean):
    def predict(self, images):
        return super().predict(images)[:, : len(self.means)]

class DeclaresNovelClasses(KnownOnly):
    compare_tags = ("novel_classes",)

class NovelOnly(NearestMean):
    def fit(self, task):
        super().fit(task)
        self.means /= task.num_outputs // self.missing

class Squeezes(NearestMean):
    def predict(self, images):
        return super().predict(images).squeeze()

class Unseeded(NearestMean):
    def fit(self, task):
        super().fit(task)
        self.means += int.from_bytes(os.urandom(3)) / 2**20

class Transductive(NearestMean):
    def predict(self, images):
        scores = super().predict(images)
        return scores - scores.mean(0)

class IgnoresLabels(NearestMean):
    def fit(self, task):
        self.means, self.missing = torch.rand(task.num_outputs, 192), 0

class HoldsAFunction(NearestMean):
    def fit(self, task):
        super().fit(task)
        self.helper = lambda: 1
"""


@pytest.mark.parametrize(
    ("cls", "failed_check"),
    [
        ("NearestMean", None),
        ("Looping", None),
        ("DeclaresNovelClasses", "shapes and finite scores"),
        ("Squeezes", "shapes and finite scores"),
        ("Unseeded", "same seed, same scores"),
        ("Transductive", "scores independent of other images"),
        ("IgnoresLabels", "training changes something"),
        ("OmitsState", "resume"),
        ("HoldsAFunction", "save and load"),
    ],
)
def test_contract_violation_fails_only_the_matching_check(run_cli, tmp_path, cls, failed_check):
    (tmp_path / "methods.py").write_text(METHODS)
    outcome = run_cli(f"check --small --json --method methods.py:{cls}")
    assert [result["name"] for result in outcome.json if not result["passed"]] == (
        [failed_check] if failed_check else []
    )
    assert outcome.code == bool(failed_check)


@pytest.mark.parametrize(("cls", "detail"), [("KnownOnly", "class_count=False"), ("NovelOnly", "only with novel")])
def test_method_for_one_kind_of_protocol_passes(run_cli, tmp_path, cls, detail):
    (tmp_path / "methods.py").write_text(METHODS)
    outcome = run_cli(f"check --small --json --method methods.py:{cls}")
    assert outcome.code == 0
    assert detail in outcome.json[0]["detail"]


@pytest.mark.parametrize("name", ["fixmatch", "My Method", "../up", "class", "torch", "existing"])
def test_new_plugin_rejects_invalid_or_existing_names(run_cli, tmp_path, name):
    (tmp_path / "existing").mkdir()
    assert run_cli("new-plugin", type(tmp_path)(name)).code == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["existing"]
