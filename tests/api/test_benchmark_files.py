"""A malformed benchmark file is reported with its path and the cause."""

import pytest

import harness

TABLE = 'protocol = "ssl"\n[[benchmark]]\ndata = "digits"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("[[benchmark", "not valid TOML"),
        ("", r"no \[\[benchmark"),
        ('[benchmark]\nname = "a"', r"no \[\[benchmark"),
        (TABLE, "`name` or `cells`"),
        ('[[benchmark]]\nname = "a"', "protocol and data"),
        (TABLE + "cells = [1]", "cells="),
        (TABLE + "cells.a = 1", "cells="),
        (TABLE + 'name = "a"\nsettings = 4', "settings="),
        (TABLE + 'name = "a"\nseed = 1', "seeds"),
        (TABLE + 'name = "a"\nseeds = "all"', "seeds="),
        (TABLE + 'name = "a"\n[fingerprints]\na = "abc"', "fingerprints="),
    ],
)
def test_malformed_file_raises_an_input_error(text, message, tmp_path):
    path = tmp_path / "mine.toml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(harness.InputError, match=message) as error_info:
        harness.read_benchmarks(path)
    assert "mine.toml" in str(error_info.value)


def test_top_level_settings_apply_to_every_benchmark(tmp_path):
    (path := tmp_path / "mine.toml").write_text("settings = { shots = 3 }\n" + TABLE + 'name = "a"', "utf-8-sig")
    assert harness.read_benchmarks(path)[0].settings == {"shots": 3}
