"""`compare` selects protocols and methods from what plugins declare."""

import pytest

import harness
from compare_support import (
    FIT_CALLS,
    OtherOracle,
    PixelOracle,
    create_budget,
    use_mock_clock_and_two_repeats,  # noqa: F401
    write_dataset,
)
from harness.api import registry
from harness.api.ordering import find_default_protocol, get_sort_orders
from harness.comparison.candidates import list_candidates, list_default_methods, select_methods
from harness.runner.configured_method import configure_methods
from harness.runner.splits import LoadedBenchmark

STANDARD_METHODS = ["zsclip", "linear_probe", "hybrid", "coop", "fixmatch"]
PLUGIN = """
import harness
from compare_support import OtherOracle, PixelOracle, PoolOracle

class Custom(harness.Protocol):
    name = "custom"
    headline = "error_rate"
    {protocol_declaration}

    class Config(harness.Config):
        shots: int

    def split(self, catalog, seed):
        raise AssertionError("compare must create the splits")

    @classmethod
    def metrics(cls, confusions, split):
        return dict(error_rate=100 - 100 * confusions["test"].trace() / confusions["test"].sum())

class Tagged(PoolOracle):
    compare_tags = {method_tags}

@harness.hookimpl
def harness_protocols():
    return [Custom, harness.Lazy("a_missing_protocol", "not_installed:Missing")]

@harness.hookimpl
def harness_methods():
    return [
        OtherOracle,
        Tagged,
        harness.Lazy("oracle", "compare_support:PixelOracle", compare_tags={lazy_tags}, sort_order=15),
        harness.Lazy("a_missing_method", "not_installed:Missing"),
    ]
"""


@pytest.fixture
def install_declarations(install_plugin):
    def install_declarations(protocol_tags=None, method_tags=(), lazy_tags=()):
        declaration = f"compare_tags = {protocol_tags}" if protocol_tags else ""
        source = PLUGIN.format(protocol_declaration=declaration, method_tags=method_tags, lazy_tags=lazy_tags)
        install_plugin("third_party", source)

    return install_declarations


def list_methods(protocol):
    return list_default_methods(registry.find_entry("protocols", protocol).load())


def test_plugin_without_declarations_changes_no_default(install_declarations):
    install_declarations()
    assert {protocol: list_methods(protocol) for protocol in ("ssl", "ossl", "ltssl", "owssl", "custom")} == {
        "ssl": STANDARD_METHODS,
        "ossl": [*STANDARD_METHODS, "dwd"],
        "ltssl": [*STANDARD_METHODS, "ccl"],
        "owssl": ["zsclip", "hybrid", "coop", "simgcd", "owmatch"],
        "custom": STANDARD_METHODS,
    }
    assert (find_default_protocol(), find_default_protocol(has_novel_classes=True)) == ("ssl", "owssl")
    assert list(get_sort_orders("protocols")) == ["ssl", "ossl", "owssl", "ltssl", "a_missing_protocol", "custom"]


def test_plugin_method_joins_defaults_by_tag_or_protocol_name(install_declarations):
    install_declarations(method_tags=("ltssl",), lazy_tags=("known_classes",))
    assert list_methods("ltssl") == ["zsclip", "oracle", *STANDARD_METHODS[1:], "ccl", "pooled"]
    assert list_methods("ssl") == ["zsclip", "oracle", *STANDARD_METHODS[1:]]
    assert "oracle" not in list_methods("owssl")


def test_plugin_protocol_runs_methods_that_declare_its_tags(install_declarations, tmp_path):
    install_declarations(protocol_tags=("x_ray",), method_tags=("x_ray",), lazy_tags=("custom",))
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=2)
    result = harness.compare(data, protocol="custom", time=create_budget(60))
    assert (result.protocol, result.metric) == ("custom", "accuracy")
    assert [*(method.method for method in result.methods), *result.left_out] == ["oracle", "pooled"]
    assert harness.load(result.model).classes == ["cat", "dog"]


def test_tags_of_plugin_protocol_determine_metric_notes_and_options(install_declarations, tmp_path):
    install_declarations(protocol_tags=("novel_classes", "imbalanced", "outliers"))
    data = write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}, test=2, novel=2)
    with pytest.raises(harness.InputError, match="custom requires the new classes"):
        harness.compare(data, PixelOracle, protocol="custom")
    result = harness.compare(data, PixelOracle, protocol="custom", new_classes=1, time=create_budget(60))
    assert (result.metric, result.methods[0].new_share) == ("balanced_accuracy", 100)
    assert "only your classes are scored" in " ".join(result.notes)


def test_protocol_without_matching_methods_requires_method_option(install_declarations, tmp_path):
    install_declarations(protocol_tags=("x_ray",))
    with pytest.raises(harness.InputError, match=r"No method declares.*x_ray.*--method"):
        harness.compare(write_dataset(tmp_path / "data", {"cat": 2, "dog": 2}), protocol="custom")


def test_method_with_cached_features_finishes_its_folds_first(tmp_path, monkeypatch):
    monkeypatch.setattr(OtherOracle, "uses_cached_features", True)
    data = write_dataset(tmp_path / "data", {"cat": 3, "dog": 3})
    harness.compare(data, [PixelOracle, OtherOracle], time=create_budget(100), settings={"other.steps": 5})
    assert [name for name, _ in FIT_CALLS[:3]] == ["other"] * 3


def list_candidate_names(methods, settings):
    configured_methods, _ = select_methods(methods, "quick", settings, LoadedBenchmark.resolve("ssl"), False)
    return [candidate.name for candidate in list_candidates(configured_methods, has_pool=True, has_new_classes=False)]


def test_default_candidates_are_sorted_by_cost_of_backbones():
    assert list_candidate_names(None, {}) == [
        "linear_probe (dinov2-small@112)",
        "zsclip (clip-b32)",
        "linear_probe (dinov2-small)",
        "hybrid (dinov2-small + clip-b32) without unlabeled images",
        "linear_probe (dinov2-base@168)",
        "zsclip (siglip2-base)",
        "hybrid (dinov2-base@168 + siglip2-base) without unlabeled images",
        "hybrid (dinov2-small + clip-b32)",
        "hybrid (dinov2-base@168 + siglip2-base)",
        "coop",
        "fixmatch",
    ]


@pytest.mark.parametrize("has_unnamed_classes", [False, True])
def test_hybrid_ends_at_its_full_default_and_uses_names_if_there_are_any(has_unnamed_classes):
    benchmark = LoadedBenchmark.resolve("owssl")
    methods, _ = select_methods(["hybrid"], "quick", {}, benchmark, has_unnamed_classes)
    [expected] = configure_methods(["hybrid"], "short", {"use_names": not has_unnamed_classes}, benchmark.benchmark)
    assert (len(methods), methods[-1].settings) == (2, expected.settings)


def test_declared_settings_that_contradict_the_users_are_dropped():
    assert len(list_candidate_names(["hybrid"], {"use_labels": False, "use_pool": False})) == 2


def test_backbone_setting_replaces_declared_backbones():
    assert list_candidate_names(["zsclip", "linear_probe"], {"zsclip.backbone": "clip-b16", "max_iterations": 9}) == [
        "linear_probe (dinov2-small@112)",
        "linear_probe (dinov2-small)",
        "linear_probe (dinov2-base@168)",
        "zsclip",
    ]


def test_default_methods_that_cannot_use_the_backbone_are_excluded():
    def select_defaults(settings):
        return select_methods(None, "quick", settings, LoadedBenchmark.resolve("ssl"), has_unnamed_classes=False)

    methods, excluded = select_defaults({"backbone": "dinov2-small@112"})
    assert [method.name for method in methods] == ["linear_probe", "hybrid", "fixmatch"]
    assert list(excluded) == ["zsclip", "coop"]
    for settings in ({"backbone": "dinov2-smal"}, {"coop.backbone": "dinov2-small"}):
        with pytest.raises(harness.InputError, match="dinov2-small"):
            select_defaults(settings)


def test_split_option_sets_a_required_protocol_setting(run_cli, install_plugin, tmp_path):
    source = PLUGIN.format(protocol_declaration="", method_tags=(), lazy_tags=())
    install_plugin("custom_plugin", source.replace("shots: int", "noise: float"))
    command = (
        "compare",
        write_dataset(tmp_path / "pets", {"cat": 2, "dog": 2}, test=2),
        "--protocol custom --method other",
    )
    assert "noise" in run_cli(*command).err
    assert "Use --shots" in run_cli(*command, "--split shots=2").err
    assert run_cli(*command, "--split noise=0.2").code == 0
    (directory,) = (tmp_path / "results").glob("*/runs")
    assert {record.definition.settings["noise"] for record in harness.read_records(directory)} == {0.2}
