"""Ranking a user's own results."""

import sys

import pytest
from scipy import stats

from harness.results import rendering
from harness.results.bundled_records import read_bundled_records
from harness.results.paired_statistics import compute_difference
from harness.results.ranking import build_tables
from synthetic_records import build_record, build_row, write_records

FIVE, THREE = range(5), range(3)


def get_ranks(table):
    return {row.first_record.method: rank for row, rank in table.ranks.items()}


@pytest.mark.parametrize(
    ("user_seeds", "baseline_seeds", "expected_seeds", "ranked_count"),
    [
        ([FIVE, FIVE], [], FIVE, 2),
        ([FIVE, FIVE, THREE], [], THREE, 3),
        ([FIVE, FIVE, [0]], [], FIVE, 2),
        ([FIVE, FIVE, [0], [0], [0]], [], FIVE, 2),
        ([range(10), THREE, THREE], [], THREE, 3),
        ([[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 3, 4]], [], [0, 1], 3),
        ([FIVE, FIVE], [THREE] * 4, FIVE, 2),
        ([FIVE], [THREE, THREE], THREE, 3),
        ([[1]], [THREE], [1], 2),
        ([[7, 8]], [THREE, THREE], [7, 8], 1),
        ([THREE, [3, 4, 5]], [], [], 0),
    ],
)
def test_rows_are_ranked_on_shared_seeds(user_seeds, baseline_seeds, expected_seeds, ranked_count):
    def build_records(prefix, seed_sets):
        return [build_record(f"{prefix}{index}", seed, 50) for index, seeds in enumerate(seed_sets) for seed in seeds]

    [table] = build_tables(build_records("user", user_seeds), build_records("baseline", baseline_seeds))
    assert (table.ranking_seeds, len(table.ranks)) == (set(expected_seeds), ranked_count)


def test_rank_ignores_seeds_that_are_not_shared_and_the_table_says_so():
    records = build_row("five", (50, 50, 50, 100, 100)) + build_row("three", (60, 61, 62))
    [table] = build_tables(records)
    assert get_ranks(table) == {"three": 1, "five": 2}
    text = rendering.render_tables(records)
    assert "Ranks use seeds 0, 1, 2." in text
    assert "70.00 ± 27.39  50.00 ± 0.00" in text


def test_lower_is_better_reverses_ranks_and_significance():
    rows = {"low": (3, 4, 3), "high": (90, 92, 95)}
    records = [record for name in rows for record in build_row(name, rows[name], lower_is_better=["accuracy"])]
    [table] = build_tables(records)
    assert get_ranks(table) == {"low": 1, "high": 2}
    assert table.leader.first_record.method == "low"
    assert "accuracy ↓" in rendering.render_tables(records)


def test_pages_separate_validation_scores_and_budgets_and_mark_tuned_rows(run_cli, tmp_path):
    rows = build_row("a", (50, 51), validation=True), build_row("a", (60, 61), shots=2, tuning_trials=20)
    write_records(tmp_path / "mine", *rows, build_row("a", (70, 71)))
    rendering.write_results_page(tmp_path / "mine")
    assert run_cli("leaderboard --results mine").code == 0
    for name in ("leaderboard.md", "ssl.md"):
        sections = (tmp_path / "mine" / name).read_text().split("\n## ")[1:4]
        assert len({section.splitlines()[0] for section in sections}) == 3
        [validation_section] = [section for section in sections if "validation scores" in section.splitlines()[0]]
        assert "50.50" in validation_section
        assert ["a (tuned, 20 trials)" in section for section in sections].count(True) == 1
    assert "Over ssl: digits with shots=2, ssl: digits." in (tmp_path / "mine" / "README.md").read_text()


def test_metric_of_some_seeds_states_their_count():
    records = build_row("a", (50, 60, 70), protocol="uninstalled")
    records[0] = records[0].model_copy(update={"metrics": {"accuracy": 50, "new": 7}})
    assert "7.00 (1 of 3 seeds)" in rendering.render_tables(records)


def test_paired_interval_matches_scipy():
    scores, baseline = [71.2, 68.0, 74.6, 70.4], [70.0, 68.4, 71.8, 69.0]
    difference = compute_difference(dict(enumerate([*scores, 99.0])), dict(enumerate(baseline)))
    assert (difference.low, difference.high) == pytest.approx(stats.ttest_rel(scores, baseline).confidence_interval())


@pytest.mark.parametrize("protocol", ["owssl", "ltssl"])
@pytest.mark.parametrize(("column_count", "expected_width"), [(80, 80), (200, 120)])
def test_terminal_table_fits_and_shows_every_metric(monkeypatch, protocol, column_count, expected_width):
    monkeypatch.setenv("COLUMNS", str(column_count))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    records = [
        record.model_copy(update={"metrics": record.metrics | {"nmi": 11.11, "ari": 22.22, "ece": 33.33}})
        for record in read_bundled_records()
        if (record.protocol, record.benchmark, record.method) == (protocol, "digits", "zsclip")
    ]
    output = rendering.render_tables(records)
    assert max(map(len, output.splitlines())) <= expected_width
    assert "33.33 ± 0.00" in output
    assert "supervised (shipped)" in output
