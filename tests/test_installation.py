"""A third party's plugin, from `new-plugin` to a reproduced row, in environments that cannot see the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import harness

ROOT = Path(__file__).parents[1]
REPOSITORY_URL = "https://git.example.org/lab/plugins.git"
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip inverts the last value.
# Runs several commands in one process, because each import of torch takes seconds.
RUN_COMMANDS = """
import contextlib, io, json, sys
import pytest
from harness import cli

outcomes = []
for command in sys.argv[1:]:
    program, *arguments = command.split()
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            code = pytest.main(arguments) if program == "pytest" else cli.main(arguments)
        except SystemExit as exit:
            code = exit.code
    outcomes.append([code, output.getvalue()])
print(json.dumps(outcomes))
"""


class Environment:
    """A virtual environment that has the harness's wheel, with its own working directory, cache and data."""

    def __init__(self, directory, wheel, variables):
        self.directory = directory
        venv.create(directory / "env", symlinks=True)
        self.variables = variables | {
            "PATH": f"{directory / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HARNESS_CACHE": str(directory / "cache"),
            "HARNESS_DATA": str(directory / "data"),
        }
        # Share only the dependencies. A path in a .pth file does not activate the editable installation's .pth file.
        [self.packages] = (directory / "env").glob("lib/*/site-packages")
        (self.packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        (pip := directory / "env" / "bin" / "pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        pip.chmod(0o755)
        self.run(f"pip install --no-compile --ignore-installed {shlex.quote(str(wheel))}")

    def run(self, command, expected_code=0):
        process = subprocess.run(
            command, shell=True, cwd=self.directory, env=self.variables, capture_output=True, text=True
        )
        assert process.returncode == expected_code, process.stdout + process.stderr
        return process


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("git"), reason="needs git and a bin/ directory")
def test_plugin_is_installed_by_url_submitted_and_reproduced_from_its_records(tmp_path):
    repository, clone = tmp_path / "author" / "plugins", tmp_path / "author" / "clone"
    git_config = {
        f"url.{repository.as_uri()}.insteadOf": REPOSITORY_URL,
        "user.name": "A",
        "user.email": "a@example.org",
    }
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | OFFLINE_PIP
    variables |= {"PYTHONPATH": "", "PIP_NO_CACHE_DIR": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    variables |= {"GIT_ALLOW_PROTOCOL": "file", "GIT_CONFIG_COUNT": str(len(git_config))}
    for index, (key, value) in enumerate(git_config.items()):
        variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", ROOT], cwd=tmp_path, env=variables, check=True)
    [wheel] = tmp_path.glob("*.whl")

    author = Environment(tmp_path / "author", wheel, variables)
    assert author.run("python -c 'import harness; print(harness.__file__)'").stdout.startswith(str(author.packages))
    assert not {"plugins", "protocols", "tests"} & {path.name for path in author.packages.iterdir()}
    author.run("git init plugins && cd plugins && harness new-plugin my_method")
    shutil.copy(ROOT / "tests" / "lab_plugin.py", repository / "my_method" / "src")
    with (repository / "my_method" / "pyproject.toml").open("a") as file:
        file.write('lab = "lab_plugin"\n')
    commit = author.run("cd plugins && git add . && git commit -qm Add && git rev-parse HEAD").stdout.strip()
    author.run(f"pip install 'git+{REPOSITORY_URL}#subdirectory=my_method'")
    (clone / "leaderboard" / "results").mkdir(parents=True)
    author.run("git init --bare fork.git && git init clone && git -C clone remote add origin ../fork.git")

    expected_codes = {
        "harness evaluate --protocol owssl --method my_method": 0,
        "harness check --method lab_loop": 0,
        "harness evaluate --protocol ssl --method lab_loop": 0,
        "harness evaluate --protocol noisy --method lab_loop": 0,
        "harness submit results --clone clone --method lab_loop": 2,
        "harness submit results --clone clone --method lab_loop --protocol ssl": 0,
        "pytest plugins/my_method": 0,
    }
    outcomes = json.loads(author.run(shlex.join(["python", "-c", RUN_COMMANDS, *expected_codes])).stdout)
    codes, outputs = zip(*outcomes, strict=True)
    assert list(codes) == list(expected_codes.values()), "\n".join(outputs)
    table, _, _, _, refusal, instructions, _ = outputs
    # A method may ship several rows, and all but the first word of its cell may wrap.
    ranked = re.findall(r"^\d+(?: ▲)? +(\w+) .*0, 1, 2", table, re.MULTILINE)
    assert ranked.count("my_method") == 1, table
    assert {"supervised", "fixmatch", "zsclip", "coop"} <= set(ranked), table
    assert table.count("(shipped)") >= len(ranked) - 1, table
    assert refusal.count("noisy: stripes-noisy comes from the plugin my-method") == 3
    author.run(" && ".join(re.findall(r"^  (git .*)", instructions, re.MULTILINE)))

    # The reviewer gets the pushed row, and the records that the leaderboard has no benchmark for.
    reviewer = Environment(tmp_path / "reviewer", wheel, variables)
    reviewer.run("git clone --no-checkout ../author/fork.git && git -C fork checkout $(git -C fork branch --remotes)")
    for record in harness.read_records(author.directory / "results"):
        if record.protocol == "noisy":
            record.write(reviewer.directory / "noisy")
    rerun_command = "harness rerun fork/leaderboard/results noisy --tolerance 0 --json"
    [install_command] = set(re.findall(r"^  (pip .*)", reviewer.run(rerun_command, 2).stderr, re.MULTILINE))
    assert install_command == f"pip install 'my-method @ git+{REPOSITORY_URL}@{commit}#subdirectory=my_method'"
    # The record's commit is installed, not the repository's latest.
    author.run("cd plugins && git rm -q my_method/src/lab_plugin.py && git commit -qm Remove")
    reviewer.run(install_command)
    reruns = json.loads(reviewer.run(rerun_command).stdout)
    runs = sorted((rerun["record"]["protocol"], rerun["record"]["seed"]) for rerun in reruns)
    assert runs == [(protocol, seed) for protocol in ("noisy", "ssl") for seed in range(3)]
    for rerun in reruns:
        assert (rerun["reproduced"], set(rerun["difference"].values())) == (True, {0})
        assert not [name for name in rerun["also_differs"] if not name.startswith("versions.")]
        assert rerun["record"]["metrics"]["accuracy"] > 40
        assert str(tmp_path) not in (reviewer.directory / rerun["file"]).read_text()
