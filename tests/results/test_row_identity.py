"""Which records share a table's row."""

from datetime import timedelta

import pytest

import harness
from harness.leaderboard.directory import LeaderboardDirectory
from harness.leaderboard.validation import find_leaderboard_errors
from harness.results.bundled_records import read_bundled_records
from harness.results.ranking import build_tables, find_benchmark
from harness.runner.configured_method import configure_methods
from support import NearestMean


@pytest.fixture
def records():
    """The shipped `fixmatch` row on digits, by seed."""
    row_key = "ssl", "digits", "fixmatch"
    matches = [
        record for record in read_bundled_records() if (record.protocol, record.benchmark, record.method) == row_key
    ]
    return sorted(matches, key=lambda record: record.seed)


def change_code(record, **changes):
    return record.model_copy(update={"source_hash": "0" * 32, "finished": record.finished + timedelta(1), **changes})


def list_row_seeds(records, baselines=()):
    [table] = build_tables(records, baselines)
    return sorted(sorted(row.records) for row in table.rows)


def test_current_code_resolves_every_shipped_record_to_its_row():
    records = [record for record in read_bundled_records() if (record.method, record.method_version) != ("hybrid", "1")]
    for record in {record.row_key: record for record in records}.values():
        [method] = configure_methods([record.method], record.preset, record.changed, find_benchmark(record))
        assert (method.identity["method_version"], method.settings) == (record.method_version, record.settings)


def test_rerun_refuses_a_record_of_a_replaced_version():
    record = next(item for item in read_bundled_records() if (item.method, item.method_version) == ("hybrid", "1"))
    [result] = harness.rerun(record)
    assert isinstance(result.error, harness.InputError)
    assert "version 1 of hybrid, which version 2 has replaced" in str(result.error)


def test_new_run_replaces_the_shipped_row_regardless_of_source_hash(records):
    assert list_row_seeds([change_code(records[0], confusions=records[1].confusions)], records) == [[0]]


def test_shipped_method_shares_a_row_across_revisions_unless_they_disagree(records):
    assert list_row_seeds([*records[:2], *map(change_code, records[1:])]) == [[0, 1, 2]]
    assert list_row_seeds([*records, change_code(records[0], confusions=records[1].confusions)]) == [[0], [0, 1, 2]]


def test_third_party_revisions_never_share_a_row(records):
    first, second, third = (record.model_copy(update={"package": "other"}) for record in records)
    assert list_row_seeds([first, second, change_code(third)]) == [[0, 1], [2]]


def test_leaderboard_accepts_a_new_seed_from_newer_code_but_no_repeated_seed(records, tmp_path):
    for record in [*records[:2], change_code(records[2])]:
        record.write(tmp_path)
    assert find_leaderboard_errors(LeaderboardDirectory(tmp_path)) == []
    change_code(records[0]).write(tmp_path)
    [error] = find_leaderboard_errors(LeaderboardDirectory(tmp_path))
    assert "other code needs a new version" in error


def test_added_setting_is_recorded_only_when_changed(tmp_path):
    class Smoothed(NearestMean):
        class Config(harness.Config):
            smoothing: float = harness.added_setting(0.0, ge=0)

    def get_settings(**settings):
        return harness.evaluate("ssl", Smoothed, seed=0, settings=settings, results=tmp_path)[0].settings

    assert get_settings() == get_settings(smoothing="0") == {}
    assert get_settings(smoothing=0.5) == {"smoothing": 0.5}
