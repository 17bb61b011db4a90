"""Changed budgets, protocol classes, `Benchmark` objects, and splits that give other labels than the true ones."""

import csv
import importlib
import sys
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.api import registry
from harness.leaderboard.directory import LeaderboardDirectory
from harness.leaderboard.validation import find_leaderboard_errors
from harness.runner.splits import LoadedBenchmark
from harness_protocols.ssl import Standard
from support import NearestMean, write_image_directory

NOISY_PROTOCOL = '''
import numpy as np

import harness


class NoisyLabels(harness.Protocol):
    """Each label is replaced by another class with the probability `noise`."""

    name = "noisy"

    class Config(harness.Config):
        shots: int
        noise: float = 0.2

    def split(self, catalog, seed):
        count, drawn = len(catalog.classes), enumerate(catalog.by_class(seed))
        labeled = np.concatenate([catalog.take(indices, label, self.config.shots)[0] for label, indices in drawn])
        is_noisy = catalog.draw_uniform(labeled, f"noisy {seed}") < self.config.noise
        offsets = 1 + (catalog.draw_uniform(labeled, f"offset {seed}") * (count - 1)).astype(int)
        labels = (catalog.labels[labeled] + is_noisy * offsets) % count
        pool = np.setdiff1d(catalog.train, labeled)
        return harness.Split(labeled=labeled, labels=labels, unlabeled=pool, test=catalog.test, known=range(count))

    @classmethod
    def metrics(cls, confusions, split):
        return {"accuracy": 100 * confusions["test"].trace() / confusions["test"].sum()}
'''
NOISY_PLUGIN = f"{NOISY_PROTOCOL}\n\n@harness.hookimpl\ndef harness_protocols():\n    return [NoisyLabels]\n"


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(protocol="ssl", method=NearestMean, **options):
        return harness.evaluate(protocol, method, **{"seed": 0, "results": tmp_path / "results"} | options)

    return evaluate


def derive_protocol(edit_split):
    class Derived(Standard):
        name = "derived"

        def split(self, catalog, seed):
            return edit_split(catalog, super().split(catalog, seed))

    return Derived


def test_repeated_shots_run_every_budget_on_every_seed(run_cli, tmp_path):
    (tmp_path / "mean.py").write_text("import support\n\nclass Mean(support.NearestMean):\n    pass\n")
    seeds = [f"--seed {seed}" for seed in range(5)]
    result = run_cli("evaluate --protocol ssl --method mean.py --shots 2 --shots 8 --shots 2 --json", *seeds)
    records = harness.read_records(tmp_path / "results")
    assert len(result.json) == 10
    assert sorted((record.definition.settings["shots"], record.labels_used, record.seed) for record in records) == [
        (shots, 10 * shots, seed) for shots in (2, 8) for seed in range(5)
    ]
    assert {(record.benchmark, record.pinned) for record in records} == {("digits", False)}
    assert "seed 4 (shots=2):" in result.err
    assert "seed 4 (shots=8):" in result.err


@pytest.mark.parametrize(
    ("protocol", "options"),
    [("ssl", {"shots": np.int64(4)}), ("owssl", {"split": {"share": "0.5"}}), ("ossl", {"split": {"pool": "all"}})],
)
def test_unchanged_setting_gives_the_benchmarks_record(evaluate, protocol, options):
    [record] = evaluate(protocol, **options)
    assert record.pinned
    assert evaluate(protocol) == [record]


@pytest.mark.parametrize(
    ("protocol", "options", "expected_counts"),
    [
        ("owssl", {"shots": 3}, [3] * 5 + [0] * 5),
        ("ssl", {"split": {"share": 0.02}}, [2] * 10),
        ("ossl", {"split": {"known": np.array([0, 1])}}, [4, 4] + [0] * 8),
        ("ltssl", {"shots": 10}, [10, 7, 5, 4, 3, 2, 2, 1, 1, 1]),
    ],
)
def test_overrides_replace_the_benchmarks_settings(evaluate, protocol, options, expected_counts):
    assert evaluate(protocol, **options)[0].split.per_class["labeled"] == expected_counts


@pytest.mark.parametrize(("protocol", "shots"), [("ssl", [2, 0]), ("ssl", [2, 500]), ("ltssl", [20, 2]), ("ssl", [])])
def test_invalid_budget_is_refused_before_any_run(evaluate, tmp_path, protocol, shots):
    with pytest.raises(harness.InputError):
        evaluate(protocol, shots=shots)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("options", [{"shots": 2, "seed": 9}, {"validate": True}])
def test_pins_are_checked_on_the_unchanged_split(evaluate, options):
    benchmark = harness.Benchmark(name="mine", protocol="ssl", data="digits", settings={"shots": 4})
    fingerprints = registry.find_entry("benchmarks", "digits", "ssl").item.fingerprints
    assert not evaluate(benchmark=benchmark.model_copy(update={"fingerprints": fingerprints}), **options)[0].pinned
    with pytest.raises(harness.InputError, match="not the published one"):
        evaluate(benchmark=benchmark.model_copy(update={"fingerprints": fingerprints[::-1]}), **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shots": 2}, "it does not describe digits: it has shots=2 in place of"),
        ({"validate": True}, "it has validation"),
    ],
)
def test_leaderboard_refuses_changed_budgets_and_validation_scores(evaluate, tmp_path, options, reason):
    [record] = evaluate(**options)
    errors = find_leaderboard_errors(LeaderboardDirectory(tmp_path))
    assert any(error.startswith(f"{record.file_name}: {reason}") for error in errors)


def test_settings_that_remove_the_headline_are_refused(evaluate):
    settings = {"shots": 2, "score_pool": True}
    benchmark = harness.Benchmark(name="mine", protocol="owssl", data="digits", settings=settings, headline="gcd_all")
    with pytest.raises(harness.InputError, match="ranked by gcd_all"):
        evaluate("owssl", benchmark=benchmark, split={"score_pool": False})


def test_registered_class_and_object_equal_their_names(evaluate):
    assert evaluate(Standard, benchmark=registry.find_entry("benchmarks", "digits", "ssl").item) == evaluate()


def test_edited_benchmark_object_gets_another_record(evaluate):
    benchmark = harness.Benchmark(name="mine", protocol="ltssl", data="digits", settings={"shots": 10})
    for headline in ("tail", "head"):
        [record] = evaluate("ltssl", benchmark=benchmark.model_copy(update={"headline": headline}))
        assert (record.benchmark, record.headline) == ("mine", headline)


def test_edited_protocol_class_gets_another_record(evaluate, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    records = []
    for factor in ("100", "50.0"):
        (tmp_path / "edited_protocol.py").write_text(NOISY_PROTOCOL.replace("100", factor))
        monkeypatch.delitem(sys.modules, "edited_protocol", raising=False)
        importlib.invalidate_caches()
        protocol = importlib.import_module("edited_protocol").NoisyLabels
        records += evaluate(protocol, data="digits")
        assert evaluate(protocol, data="digits") == records[-1:]
    assert records[0].score == pytest.approx(2 * records[1].score)


def test_data_names_a_registered_dataset_unless_the_path_exists(run_cli, tmp_path):
    command = "split --protocol ssl --data digits --json"
    assert run_cli(command).json["fingerprint"] == run_cli("split --protocol ssl --json").json["fingerprint"]
    assert run_cli("split --protocol ssl --data digits@16px --json").json["benchmark"] == "data:digits@16px"
    assert "digits is a registered data set" in run_cli(command, "--mirror").err
    write_image_directory(tmp_path / "digits", ["cat", "dog"], 8)
    assert run_cli(command).json["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": None}, "`protocol` must be"),
        ({"protocol": Standard(None)}, "`protocol` must be"),
        ({"protocol": harness.Protocol}, "must define metrics and split and name"),
        ({"protocol": type("Copy", (Standard,), {})}, "'ssl' is a registered protocol"),
        ({"protocol": type("Copy", (Standard,), {"name": "copy"})}, "Pass data"),
        ({"method": None}, "`method` must be"),
        ({"method": [["fixmatch"]]}, "`method` must be"),
        ({"method": NearestMean(None)}, "`method` must be"),
        ({"benchmark": 3}, "`benchmark` must be"),
        ({"benchmark": harness.Benchmark(name="digits", protocol="ssl", data="digits")}, "another definition"),
        ({"benchmark": harness.Benchmark(name="digits@8px", protocol="ssl", data="digits")}, "cannot contain"),
        ({"benchmark": harness.Benchmark(name="mine", protocol="ossl", data="digits")}, "protocol='ossl'"),
        ({"seed": "0"}, "`seed` must be an integer"),
        ({"seed": [0, 1.5]}, "`seed` must be an integer"),
        ({"shots": 0.5}, "`shots` must be an integer"),
        ({"shots": True}, "`shots` must be an integer"),
        ({"settings": ["steps=1"]}, "`settings` must be a dict"),
        ({"settings": {1: 2}}, "`settings` must be a dict"),
        ({"split": "known=5"}, "`split` must be a dict"),
    ],
)
def test_invalid_argument_is_an_input_error(evaluate, options, message):
    with pytest.raises(harness.InputError, match=message):
        evaluate(**options)


@pytest.mark.parametrize("validate", [False, True])
def test_method_gets_the_given_labels_and_is_scored_on_the_true_ones(evaluate, validate):
    def rotate_labels(catalog, split):
        return replace(split, labels=(catalog.labels[split.labeled] + 1) % 10, known=range(9, -1, -1))

    [rotated] = evaluate(derive_protocol(rotate_labels), data="digits", validate=validate)
    [clean] = evaluate(validate=validate)
    expected = np.roll(clean.confusions["test"].to_dense(), 1, axis=1)[::-1, ::-1]
    assert np.array_equal(rotated.confusions["test"].to_dense(), expected)


def test_noisy_labels_are_seeded_fingerprinted_and_exported(run_cli, install_plugin, tmp_path):
    install_plugin("noisy_plugin", NOISY_PLUGIN)
    command = "split --protocol noisy --data digits --shots 100 --json"
    clean, noisy = (run_cli(command, f"--split noise={noise} --export {noise}.csv").json for noise in (0, 0.2))
    assert clean["fingerprint"] == run_cli("split --protocol ssl --shots 100 --json").json["fingerprint"]
    # A release that changes this fingerprint invalidates the records of every protocol that calls `draw_uniform`.
    assert (clean["mislabeled"], noisy["mislabeled"], noisy["fingerprint"]) == (0, 177, "389b7b0a925fa18d")
    assert (tmp_path / "0.csv").read_text().startswith("id,role,label\n")
    rows = list(csv.DictReader((tmp_path / "0.2.csv").read_text().splitlines()))
    assert [row["role"] for row in rows if row["label"] != row["true_label"]] == ["labeled"] * noisy["mislabeled"]
    given_labels = [int(row["label"]) for row in rows if row["role"] == "labeled"]
    assert np.bincount(given_labels).tolist() == noisy["per_class"]["labeled"]


def test_compare_uses_the_labels_of_the_data_under_a_noisy_protocol(install_plugin, tmp_path):
    install_plugin("noisy_plugin", NOISY_PLUGIN.replace("0.2", "1.0"))
    write_image_directory(tmp_path / "data" / "train", ["cat", "dog"], 1)
    write_image_directory(tmp_path / "data" / "test", ["cat", "dog"], 3, seed=1)
    result = harness.compare(tmp_path / "data", NearestMean, protocol="noisy", results=tmp_path / "results")
    assert result.standing("nearest_mean").score.value == 100


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.arange(10), "an integer for each of the 40 labeled images"),
        (np.arange(40.0) % 10, "of type float64"),
        (np.arange(40) % 11, "the class 10, which is not in Split.known"),
        (np.arange(40) % 11 - 1, "the class -1, which is not in Split.known"),
        (np.arange(40) % 9, "without the known class '9'"),
    ],
)
def test_invalid_given_labels_are_refused(evaluate, labels, message):
    with pytest.raises(harness.HarnessError, match=message):
        evaluate(derive_protocol(lambda catalog, split: replace(split, labels=labels)), data="digits")


def test_writing_to_the_catalog_fails_and_names_split_labels(evaluate):
    def overwrite_labels(catalog, split):
        catalog.labels[split.labeled] = 0

    with pytest.raises(harness.HarnessError, match=r"read-only.*Split\.labels"):
        evaluate(derive_protocol(overwrite_labels), data="digits")
    catalog = LoadedBenchmark.resolve("ssl").data.catalog
    catalog = replace(catalog, train=catalog.train.copy(), groups=np.arange(len(catalog.ids)))
    for name in ("ids", "labels", "train", "test", "extra", "groups"):
        assert not getattr(catalog, name)[:5].flags.writeable
