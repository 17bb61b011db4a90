"""The steps of `harness compare`: sample images, run trials, refit the winner, and write the report."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.api.method import Method
from harness.comparison import html_report, input_validation, recommendation, text_report
from harness.comparison.candidates import Candidate, list_candidates, select_methods
from harness.comparison.first_answer import log_first_answer
from harness.comparison.folds import Folds
from harness.comparison.image_sampler import ImageSampler
from harness.comparison.refit import calibrate_on_folds, format_predict_command, refit_method
from harness.comparison.result import Comparison, DatasetSummary, MethodResult
from harness.comparison.scheduler import Scheduler
from harness.comparison.suspect_labels import find_suspect_labels, render_suspects_csv
from harness.comparison.time_budget import TimeBudget, TimeLimitExceeded
from harness.comparison.trial_results import TrialResults
from harness.comparison.workspace import Outcome, Workspace
from harness.runner.arguments import check_integer, check_mapping, list_methods, list_values
from harness.runner.evaluate import report_failure, resolve_results_directory, warn_about_uninformative_names
from harness.utils import hardware
from harness.utils.errors import HarnessError, InputError
from harness.utils.logging import logger


def compare(
    data: Any,
    method: str | type[Method] | Sequence[str | type[Method]] | None = None,
    *,
    time: str | float | TimeBudget = "10m",
    protocol: str | None = None,
    new_classes: int | Sequence[str] = 0,
    shots: int | None = None,
    split: Mapping[str, Any] | None = None,
    preset: str = "quick",
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    results: str | Path | None = None,
) -> Comparison:
    """Compare methods on your images, write a report, and save the winner. See `harness compare --help`.

    `data` is a path, `(images, labels)`, a torch or Hugging Face `Dataset`, a dict of parts, or a `harness.Dataset`.
    `new_classes` is a count or a list of names. Invalid input raises `InputError`. A method that fails is listed in the
    result's `failed`; `HarnessError` is raised only if no method could be scored.
    """
    budget = time if isinstance(time, TimeBudget) else TimeBudget(time)
    split, settings = check_mapping("split", split), check_mapping("settings", settings)
    if shots is not None and (shots := check_integer("shots", shots)) < 1:
        raise InputError(f"--shots must be at least 1, not {shots}.")
    new_classes = (
        list_values(new_classes) if isinstance(new_classes, Iterable) else check_integer("new_classes", new_classes)
    )
    loaded_benchmark = input_validation.resolve_benchmark(data, protocol, new_classes, split)
    torch_device = hardware.choose_device(device)
    requested_methods = None if method is None else list_methods(method)
    has_unnamed_classes = isinstance(new_classes, int) and new_classes > 0
    methods, excluded = select_methods(
        requested_methods, preset, settings, loaded_benchmark, has_unnamed_classes, torch_device
    )
    results_directory = resolve_results_directory(results, loaded_benchmark.dataset).resolve()

    has_answered = not new_classes and log_first_answer(loaded_benchmark, methods, shots, torch_device, budget)
    summary = DatasetSummary.from_dataset(loaded_benchmark.data)
    input_validation.check_labels(loaded_benchmark, shots)
    logger.info(text_report.render_dataset_summary(summary))
    if any(selected.advantages.class_names or selected.advantages.novel_class_names for selected in methods):
        warn_about_uninformative_names(loaded_benchmark.data.names)
    loaded_benchmark = input_validation.add_new_classes(loaded_benchmark, new_classes)
    workspace = Workspace(results_directory, loaded_benchmark, shots)
    sampler = ImageSampler(loaded_benchmark.data, shots, torch_device, budget, workspace)
    candidates = list_candidates(methods, bool(summary.unlabeled or shots), bool(new_classes))
    selection = sampler.sample_labels([candidate.method for candidate in candidates])
    folds = Folds(loaded_benchmark, selection, len(summary.labeled), shots)
    scheduler = Scheduler(candidates, folds, sampler, workspace.runs_directory, may_stop=method is None)
    scheduler.has_answered = has_answered
    scheduler.left_out |= excluded
    _run_or_load_trials(scheduler, workspace)
    return _finish_comparison(scheduler, summary, workspace)


def _run_or_load_trials(scheduler: Scheduler, workspace: Workspace) -> None:
    folds, results, sampler = scheduler.folds, scheduler.results, scheduler.sampler
    identities = {name: candidate.method.identity for name, candidate in results.candidates.items()}
    key = [scheduler.budget.total_seconds, sampler.device.type, scheduler.may_stop, identities]
    if outcome := workspace.read_outcome(key):
        folds.set_pool(sampler.pool_order[: outcome.pool_size])
        if scheduler.load_trials(outcome.folds_by_name):
            scheduler.left_out |= outcome.left_out
            logger.info("This comparison finished earlier; a longer --time may add runs.")
            return
    scheduler.run_candidates()
    if results.scored_names and not scheduler.failed:
        folds_by_name = {name: list(trials) for name, trials in results.trials.items()}
        outcome = Outcome(pool_size=len(folds.selection.pool), folds_by_name=folds_by_name, left_out=scheduler.left_out)
        workspace.write_outcome(key, outcome)


def _finish_comparison(scheduler: Scheduler, summary: DatasetSummary, workspace: Workspace) -> Comparison:
    """Refit the winner, and write the report."""
    folds, results, budget = scheduler.folds, scheduler.results, scheduler.budget
    left_out, failed = (_merge_reasons(reasons, results) for reasons in (scheduler.left_out, scheduler.failed))
    if (name := results.winner) is None:
        reasons = [f"{name}: {reason}" for name, reason in (left_out | failed).items()]
        raise (HarnessError if failed else InputError)("\n  ".join(["No method could be scored.", *reasons]))
    winner, model_path, label_count = results.candidates[name], None, len(folds.selection.labeled)
    title = f"the refit of {winner.method.name}"
    try:
        model_path, label_count = _refit_winner(winner, scheduler, workspace)
    except TimeLimitExceeded:
        failed[title] = "--time ran out. Run the same command again to resume it with the full time."
    except Exception as error:
        failed[title] = report_failure(title, error)

    names_by_score = sorted(results.scored_names, key=lambda name: -results.estimate_score(name).value)
    rows = [MethodResult.from_trials(name, results) for name in dict.fromkeys([*results.ranking, *names_by_score])]
    best_names = {row.method: row.name for row in reversed(rows)} | {winner.method.name: name}
    expected_score, selection = results.estimate_expected_score(name, label_count), folds.selection
    suspects, checked_label_count = find_suspect_labels(scheduler, name)
    comparison = Comparison(
        protocol=folds.loaded_benchmark.protocol.name,
        found=summary,
        used={"labeled": len(selection.train), "test": len(selection.test), "unlabeled": len(selection.pool)},
        folds=folds.fold_count,
        metric="balanced_accuracy" if folds.uses_balanced_accuracy else "accuracy",
        methods=[row for row in rows if row.name == best_names[row.method]],
        candidates=rows,
        left_out=left_out,
        failed=failed,
        winner=winner.method.name,
        backbone=winner.backbone,
        expected_score=expected_score,
        recommendation=recommendation.build_recommendation(rows, results, expected_score, scheduler.left_out),
        notes=recommendation.build_notes(rows, results, summary),
        suspect_labels=list(suspects.values()),
        checked_label_count=checked_label_count,
        suspect_labels_csv=workspace.save_output("suspect-labels", ".csv", render_suspects_csv(suspects.values())),
        report=Path(),  # Its name depends on its content, which is rendered from this object.
        model=model_path,
        model_method=winner.method.name,
        model_labels=label_count if model_path and results.uses_labels(name) else 0,
        predict_command=(
            format_predict_command(model_path, winner.method, folds.loaded_benchmark.data) if model_path else None
        ),
        seconds=round(budget.elapsed_seconds, 1),
    )
    report_path = workspace.save_output(
        "report", ".html", html_report.render_report(comparison, results, list(suspects)).encode()
    )
    return comparison.model_copy(update={"report": report_path})


def _merge_reasons(reasons: Mapping[str, str], results: TrialResults) -> dict[str, str]:
    """A method without any scored candidate is listed once, under its own name."""
    scored_methods = {results.candidates[name].method.name for name in results.scored_names}
    merged: dict[str, str] = {}
    for name, reason in reasons.items():
        method_name = results.candidates[name].method.name if name in results.candidates else name
        merged.setdefault(name if method_name in scored_methods else method_name, reason)
    return merged


def _refit_winner(winner: Candidate, scheduler: Scheduler, workspace: Workspace) -> tuple[Path, int]:
    """Return the model's path and the number of labels that it was given."""
    folds, sampler, budget = scheduler.folds, scheduler.sampler, scheduler.budget
    labeled = folds.selection.labeled
    if scheduler.results.uses_labels(winner.name):
        available_seconds = budget.remaining_seconds - scheduler.estimate_refit_seconds(winner.name)
        labeled = sampler.extend_labels(winner.method, labeled, available_seconds)

    def refit_with_shots(shots: int | None) -> tuple[Path, int]:
        # Only the pool shows the model's rejector what the new classes look like.
        seed_split = folds.create_refit_split(labeled, winner.with_pool or folds.has_new_classes, shots)
        label_count = len(seed_split.split.labeled)
        calibration = calibrate_on_folds(scheduler.results, winner.name, label_count)
        return refit_method(winner.method, seed_split, calibration, sampler.device, workspace, budget), label_count

    try:
        return refit_with_shots(None)
    except InputError:
        # Using all labels can leave the pool empty, which some methods reject.
        if len(folds.selection.pool) or not folds.shots:
            raise
        return refit_with_shots(folds.shots)
