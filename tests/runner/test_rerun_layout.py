"""A record stores `--layout` and `--group`, and `rerun` reuses them."""

import json
import shutil
from pathlib import Path

import pytest

from support import write_image_directory

METHOD = ("--json --method", Path(__file__).parents[1] / "support.py:NearestMean")


@pytest.fixture(autouse=True)
def data_directory(tmp_path):
    """Its table has two label columns, and a group column that is not inferred."""
    write_image_directory(tmp_path / "data/images", "ab", 12)
    rows = [f"images/{name}/{i}.png,{name},{'xy'[i % 2]},{name}{i // 2}" for name in "ab" for i in range(12)]
    (tmp_path / "data/table.csv").write_text("\n".join(["file,label,breed,donor", *rows]))


def evaluate(run_cli, *options):
    [record] = run_cli("evaluate --protocol ssl --seed 0 --shots 2 --data data", *METHOD, *options).json
    [path] = Path("results").glob("*.json")
    return record, path


def test_rerun_uses_the_recorded_options_unless_overridden(run_cli, tmp_path):
    record, path = evaluate(
        run_cli, "--group donor --layout label=breed --layout", Path(f"table={tmp_path}/data/table.csv")
    )
    assert record["layout"] == {"table": ["table.csv"], "label": ["breed"], "group": "donor"}
    Path("data").rename("copy")
    assert "split" not in run_cli("rerun --data copy", path, *METHOD).json["also_differs"]
    for override in ("--group none", "--layout label=label"):
        outcome = run_cli("rerun --data copy", path, *METHOD, override, "--tolerance 100")
        assert outcome.code == 1
        assert "split" in outcome.json["also_differs"]
        assert "The split differs" in outcome.err


def test_path_outside_the_data_is_not_recorded_and_is_required_by_rerun(run_cli, tmp_path):
    shutil.move("data/images", "pictures/images")
    option = Path(f"images={tmp_path}/pictures")
    record, path = evaluate(run_cli, "--layout label=label --layout", option)
    assert record["layout"]["images"] is None
    assert str(tmp_path) not in path.read_text()
    outcome = run_cli("rerun --data data", path, *METHOD)
    assert (outcome.code, "--layout images=PATH" in outcome.err) == (2, True)
    assert run_cli("rerun --data data", path, *METHOD, "--layout", option).json["also_differs"] == {}


def test_rerun_of_an_unpackaged_method_asks_for_its_file(run_cli):
    _, path = evaluate(run_cli, "--layout label=label")
    outcome = run_cli("rerun --data data", path)
    assert (outcome.code, "--method file.py:Class" in outcome.err) == (2, True)


def test_record_without_layout_keeps_its_key_and_reruns_without_groups(run_cli):
    table = Path("data/table.csv")
    table.write_text(table.read_text().replace("donor", "patient_id"))
    record, path = evaluate(run_cli, "--group none --layout exact_copies=true")
    del record["layout"]
    path.write_text(json.dumps(record))
    assert evaluate(run_cli, "--group none --layout exact_copies=true") == (record, path)
    assert run_cli("rerun --data data", path, *METHOD).json["also_differs"] == {}
    assert "split" in run_cli("rerun --data data --group patient_id", path, *METHOD).json["also_differs"]
