"""Runs the shell steps of the GitHub workflows against local git repositories, with a mock `gh`."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

import harness
from support import NearestMean, add_source

ROOT = Path(__file__).parents[1]
WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github" / "workflows").iterdir()}
REPOSITORY = "owner/harness"
FORK = "contributor/harness"
MOCK_GH = """#!/bin/bash
cd "$(dirname "$0")/.."
touch pull_requests
[ "$3 $4 $5" = "--base main --head" ] || exit 1
case "$1 $2" in
  "pr list") grep -cx "$6" pull_requests || true ;;
  "pr create") echo "$6" >> pull_requests ;;
  *) exit 1 ;;
esac
"""
MOCK_RERUN = """#!/bin/bash
root="$(dirname "$0")/.."
case "$2" in
  --requirements | --add-reruns) exec real-harness "$@" ;;
  --tolerance) [ -f "$root/installed" ] && [ -f "$6" ] && cp -r "$root/output" "$5" && touch "$5/leaderboard.md" ;;
esac
"""
PROTECT_MAIN_HOOK = '#!/bin/sh\n[ "$1" != refs/heads/main ] || { echo "Protected branch update failed"; exit 1; }\n'


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, *arguments]
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@dataclass
class JobResult:
    exit_code: int = 0
    output: str = ""
    installed_commit: str | None = None


class Repository:
    """A bare remote, a contributor's clone of it, and a runner for workflow jobs."""

    def __init__(self, root):
        self.root, self.remote, self.clone = root, root / "remote.git", root / "clone"
        self.leaderboard = self.clone / "leaderboard"
        self.run_id = 0
        run_git(root, "init", "--bare", "--initial-branch=main", self.remote)
        run_git(root, "init", "--initial-branch=main", self.clone)
        write_script(root / "bin" / "gh", MOCK_GH)
        write_script(root / "bin" / "harness", f'#!/bin/sh\nexec "{sys.executable}" -P -m harness "$@"\n')

    def commit(self):
        run_git(self.clone, "add", "--all")
        run_git(self.clone, "commit", "--allow-empty", "--message=Change")

    def update_main(self):
        self.commit()
        # A fetch bypasses the remote's hook, as merging a pull request bypasses branch protection.
        run_git(self.remote, "fetch", self.clone, "main:main")

    def protect_main(self):
        write_script(self.remote / "hooks" / "update", PROTECT_MAIN_HOOK)

    def get_commit(self, branch="main"):
        return run_git(self.remote, "rev-parse", branch)

    def list_changes(self, base, branch):
        return run_git(self.remote, "diff", "--name-only", base, branch).splitlines()

    def list_pull_requests(self):
        path = self.root / "pull_requests"
        return path.read_text().split() if path.exists() else []

    def validate_pull_request(self, head_repository=FORK, branch="submission"):
        """Runs Submission for the remote's `branch`, which by default gets the clone's uncommitted changes."""
        if not run_git(self.remote, "branch", "--list", branch):
            self.commit()
            run_git(self.clone, "push", self.remote, f"HEAD:refs/heads/{branch}")
        merge_directory = self.root / "merge"
        run_git(self.root, "clone", self.remote, merge_directory)
        run_git(merge_directory, "merge", "--no-ff", "--no-edit", f"origin/{branch}")
        run_git(merge_directory, "push", "origin", "HEAD:refs/pull/1/merge")
        context = {"github.event.pull_request.head.repo.full_name": head_repository, "github.head_ref": branch}
        return self.run_job("submission", "validate", "refs/pull/1/merge", context)

    def render(self, reruns=(), after_checkout=None):
        for record in reruns:
            record.write(self.root / "artifacts" / "verified")
        context = {"inputs.reproduce": reruns, "github.token": "token", "needs.verify.outputs.artifact": "verified"}
        return self.run_job("leaderboard", "render", "main", context, after_checkout)

    def run_job(self, workflow, job, ref, context, after_checkout=None):
        """Emulates each action, and runs each shell step as GitHub does. `context` holds the expressions' values."""
        self.run_id += 1
        workspace, temporary_directory = self.root / f"workspace-{self.run_id}", self.root / f"temp-{self.run_id}"
        workspace.mkdir()
        temporary_directory.mkdir()
        output_file = temporary_directory / "output"
        environment = os.environ | {
            "PATH": f"{self.root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_HEAD_REF": context.get("github.head_ref", ""),
            "GITHUB_OUTPUT": str(output_file),
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": str(self.run_id),
            "RUNNER_TEMP": str(temporary_directory),
        }
        result = JobResult()
        for step in WORKFLOWS[workflow]["jobs"][job]["steps"]:
            if "if" in step and not context.get(step["if"]):
                continue
            inputs = step.get("with", {})
            path = workspace / inputs.get("path", "").replace("${{ runner.temp }}", str(temporary_directory))
            match step.get("uses", "").partition("@")[0]:
                case "actions/checkout":
                    run_git(workspace, "init")
                    run_git(workspace, "remote", "add", "origin", self.remote.as_uri())
                    depth = inputs.get("fetch-depth", 1)
                    run_git(workspace, "fetch", f"--depth={depth}", "origin", inputs.get("ref", ref))
                    run_git(workspace, "checkout", "--detach", "FETCH_HEAD")
                    if after_checkout:
                        after_checkout()
                case "./.github/actions/install":
                    assert run_git(workspace, "status", "--porcelain") == ""
                    result.installed_commit = run_git(workspace, "rev-parse", "HEAD")
                case "actions/download-artifact":
                    name = inputs.get("name") or context[inputs["artifact-ids"].strip("${ }")]
                    shutil.copytree(self.root / "artifacts" / name, path, dirs_exist_ok=True)
                case "actions/upload-artifact":
                    (artifact := self.root / "artifacts" / inputs["name"]).mkdir(parents=True)
                    for file in path.parent.glob(path.name):
                        shutil.copy(file, artifact)
                case _:
                    variables = {name: context[value.strip("${ }")] for name, value in step.get("env", {}).items()}
                    output_file.write_text("")
                    process = subprocess.run(
                        ["bash", "-e", "-c", step["run"]],
                        cwd=workspace,
                        env=environment | variables,
                        capture_output=True,
                        text=True,
                    )
                    result.exit_code = process.returncode
                    result.output += process.stdout + process.stderr
                    if process.returncode:
                        break
                    for name, value in (line.split("=") for line in output_file.read_text().splitlines()):
                        context[f"steps.{step['id']}.outputs.{name}"] = value
        return result


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return list(map(add_source, harness.evaluate("ssl", NearestMean, results=tmp_path_factory.mktemp("records"))))


@pytest.fixture
def repository(records, tmp_path, monkeypatch):
    """Its main branch has the record of seed 0, and no pages."""
    if not (shutil.which("git") and shutil.which("bash")):
        pytest.skip("needs git and bash")
    # Under a git hook, variables such as GIT_DIR would select the project's own repository.
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    repository = Repository(tmp_path)
    records[0].write(repository.leaderboard / "results")
    (repository.clone / "validation.py").write_text("strict = True")
    repository.update_main()
    return repository


@pytest.fixture
def mock_renderer(repository):
    """Replaces `harness`, which takes seconds to start, with a script that lists the records in one page."""
    script = '#!/bin/sh\n[ "$2" = --check ] || find leaderboard -name "*.json" | sort > leaderboard/README.md\n'
    write_script(repository.root / "bin" / "harness", script)


def test_workflows_pass_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    subprocess.run(["actionlint", *(ROOT / ".github" / "workflows").iterdir()], cwd=ROOT, check=True)


def test_pull_request_workflows_are_unfiltered_and_read_only():
    # YAML 1.1 parses the key `on` as True.
    events = {name: workflow[True] for name, workflow in WORKFLOWS.items()}
    assert set().union(*events.values()) == {"pull_request", "push", "workflow_dispatch"}
    assert {name for name in events if "pull_request" in events[name]} == {"submission", "tests"}
    for name in ("submission", "tests"):
        assert set(events[name]["pull_request"] or ()) <= {"types"}
        assert WORKFLOWS[name]["permissions"] == {"contents": "read"}
        assert not any("permissions" in job for job in WORKFLOWS[name]["jobs"].values())


def test_third_party_code_has_no_write_token_secret_or_cache():
    workflow = WORKFLOWS["leaderboard"]
    jobs = workflow["jobs"]
    assert [name for name, job in jobs.items() if "pip install" in str(job)] == ["reproduce"]
    for name in ("reproduce", "verify"):
        assert jobs[name]["permissions"] == {"contents": "read"}
        assert jobs[name]["steps"][0]["with"] == {"persist-credentials": False}
        assert "github.token" not in str(jobs[name])
    assert "outputs" not in jobs["reproduce"]
    assert set(jobs["render"]["needs"]) == {"reproduce", "verify"}
    install_action = yaml.safe_load((ROOT / ".github" / "actions" / "install" / "action.yml").read_text())
    assert not any(word in str([workflow, install_action]) for word in ("cache", "secrets"))


def test_reproduce_installs_the_source_and_only_verified_records_reach_main(repository, records):
    # `--requirements` is real. The run is mocked, since tests/test_installation.py covers it.
    records[0].write(repository.root / "output")
    (repository.root / "bin" / "harness").rename(repository.root / "bin" / "real-harness")
    write_script(repository.root / "bin" / "harness", MOCK_RERUN)
    write_script(repository.root / "bin" / "pip", f'#!/bin/sh\ncp "$3" "{repository.root}/installed"\n')
    base_commit = repository.get_commit()
    context = {"inputs.reproduce": records[0].file_name, "github.token": "token"}
    context["needs.verify.outputs.artifact"] = "verified"
    for job in ("reproduce", "verify", "render"):
        result = repository.run_job("leaderboard", job, "main", context)
        assert result.exit_code == 0, result.output
    assert (repository.root / "installed").read_text() == f"plugin @ git+https://github.com/lab/plugin@{'a' * 40}\n"
    assert repository.list_changes(base_commit, "main") == [f"leaderboard/reproduced/{records[0].file_name}"]


def test_verify_uploads_nothing_if_the_artifact_has_another_record(repository, records):
    for record in records[:2]:
        record.write(repository.root / "artifacts" / "reruns")
    result = repository.run_job("leaderboard", "verify", "main", {"inputs.reproduce": records[0].file_name})
    assert (result.exit_code, f"{records[1].file_name}: it repeats none" in result.output) == (2, True)
    assert not (repository.root / "artifacts" / "verified").exists()


def test_pull_request_without_records_passes_without_installing(repository, records):
    run_git(repository.clone, "switch", "--create", "submission")
    (repository.clone / "validation.py").write_text("strict = False")
    repository.commit()
    run_git(repository.clone, "push", repository.remote, "submission")
    # A record that reaches main later is not part of the pull request.
    run_git(repository.clone, "switch", "main")
    records[1].write(repository.leaderboard / "results")
    repository.update_main()
    result = repository.validate_pull_request()
    assert (result.exit_code, result.installed_commit) == (0, None)


def test_valid_submission_passes_with_the_base_commit_installed(repository, records):
    records[1].write(repository.leaderboard / "results")
    result = repository.validate_pull_request()
    assert (result.exit_code, result.installed_commit) == (0, repository.get_commit())
    assert "2 records are valid" in result.output


@pytest.mark.parametrize(("head_repository", "branch"), [(FORK, "submission"), (REPOSITORY, "maintenance/records")])
def test_invalid_record_fails(repository, records, head_repository, branch):
    records[1].model_copy(update={"metrics": {"accuracy": 99.0}}).write(repository.leaderboard / "results")
    result = repository.validate_pull_request(head_repository, branch)
    assert (result.exit_code, "accuracy is 99.0" in result.output) == (2, True)


def test_submission_that_edits_the_validator_fails_without_installing(repository, records):
    records[1].write(repository.leaderboard / "results")
    (repository.clone / "validation.py").write_text("strict = False")
    result = repository.validate_pull_request()
    assert (result.exit_code, result.installed_commit) == (1, None)
    assert "validation.py\n::error::A pull request that changes leaderboard/" in result.output


def test_leaderboard_replaced_by_a_symbolic_link_fails(repository):
    shutil.rmtree(repository.leaderboard)
    repository.leaderboard.symlink_to("elsewhere")
    result = repository.validate_pull_request()
    assert (result.exit_code, "no symbolic link" in result.output) == (1, True)


@pytest.mark.parametrize(("head_repository", "branch"), [(FORK, "maintenance/render"), (REPOSITORY, "submission")])
def test_submission_cannot_add_reproduced_records(repository, records, head_repository, branch):
    records[0].write(repository.leaderboard / "reproduced")
    result = repository.validate_pull_request(head_repository, branch)
    assert (result.exit_code, "may only add records to results/" in result.output) == (2, True)


def test_render_of_protected_main_opens_a_pull_request_that_passes_validation(repository):
    repository.protect_main()
    base_commit = repository.get_commit()
    assert repository.render().exit_code == 0
    assert (repository.get_commit(), repository.list_pull_requests()) == (base_commit, ["maintenance/render"])
    assert "leaderboard/ssl.md" in repository.list_changes("main", "maintenance/render")
    result = repository.validate_pull_request(REPOSITORY, "maintenance/render")
    assert (result.exit_code, "1 records are valid" in result.output) == (0, True)


@pytest.mark.usefixtures("mock_renderer")
def test_render_pushes_to_unprotected_main_only_if_something_changed(repository, records):
    base_commit = repository.get_commit()
    assert repository.render(reruns=records[:1]).exit_code == 0
    expected_paths = ["leaderboard/README.md", f"leaderboard/reproduced/{records[0].file_name}"]
    assert repository.list_changes(base_commit, "main") == expected_paths
    rendered_commit = repository.get_commit()
    assert repository.render().exit_code == 0
    assert (repository.get_commit(), repository.list_pull_requests()) == (rendered_commit, [])


@pytest.mark.usefixtures("mock_renderer")
def test_later_render_updates_its_pull_request_and_keeps_reproduced_records(repository, records):
    repository.protect_main()
    assert repository.render(reruns=records[:1]).exit_code == 0
    for record in records[1:]:
        record.write(repository.leaderboard / "results")
        repository.update_main()
        assert repository.render().exit_code == 0
        assert record.file_name in run_git(repository.remote, "show", "maintenance/render:leaderboard/README.md")
    assert repository.list_pull_requests() == ["maintenance/reproduce-1", "maintenance/render"]
    reproduced_paths = repository.list_changes("main~2", "maintenance/reproduce-1")
    assert reproduced_paths == [f"leaderboard/reproduced/{records[0].file_name}"]


@pytest.mark.usefixtures("mock_renderer")
@pytest.mark.parametrize(("rerun_count", "expected_pull_requests"), [(0, []), (1, ["maintenance/reproduce-1"])])
def test_render_of_outdated_main_discards_only_the_pages(repository, records, rerun_count, expected_pull_requests):
    result = repository.render(reruns=records[:rerun_count], after_checkout=repository.update_main)
    assert (result.exit_code, repository.list_pull_requests()) == (0, expected_pull_requests)
    assert repository.get_commit() == run_git(repository.clone, "rev-parse", "HEAD")
