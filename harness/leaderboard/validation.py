"""Validation of leaderboard records. They are read as data: no code that they name is executed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from harness.api import registry
from harness.leaderboard.directory import LeaderboardDirectory
from harness.leaderboard.source_checks import find_source_errors
from harness.results import rendering
from harness.results.markdown import escape_control_characters
from harness.results.published import read_quoted_results
from harness.results.ranking import find_benchmark
from harness.results.record import FILE_NAME, Record, read_record
from harness.results.record_checks import find_file_name_errors, find_metric_errors, has_oversized_matrix
from harness.runner.benchmark_lookup import get_recorded_settings
from harness.runner.splits import LoadedBenchmark
from harness.utils.errors import InputError
from harness.utils.files import DISTRIBUTION_NAME


def check_leaderboard(leaderboard: LeaderboardDirectory, base: Path | None, subject: str) -> None:
    """All checks of the Submission workflow. With `base`, the only difference from it may be added records."""
    errors = _find_change_errors(leaderboard.root, base) if base else []
    raise_errors(f"{subject} is not valid:", errors + find_leaderboard_errors(leaderboard))


def raise_errors(title: str, errors: list[str]) -> None:
    if errors:
        raise InputError("\n- ".join([title, *map(escape_control_characters, errors)]))


def find_leaderboard_errors(leaderboard: LeaderboardDirectory) -> list[str]:
    """Every message starts with the name of the invalid file."""
    errors: list[str] = []
    # The workflow has no plugins, so the result must not depend on those installed here.
    with registry.exclude_plugins() if leaderboard.is_published else nullcontext():
        records = read_records_with_checks(leaderboard.results, leaderboard.is_published, errors)
        read_records_with_checks(leaderboard.reproduced, True, errors)
        errors += _find_consistency_errors(records)
    try:
        read_quoted_results(leaderboard.root / "published.toml")
    except InputError as error:
        errors.append(str(error))
    return errors


def _find_change_errors(submitted: Path, base: Path) -> list[str]:
    """A submission may only add files to `results/`."""
    base_files, submitted_files = _list_files(base), _list_files(submitted)
    errors = []
    for name in sorted({*base_files, *submitted_files}):
        if name not in submitted_files:
            errors.append(f"{name}: removed, but a submission may only add records")
        elif submitted_files[name].is_symlink():
            errors.append(f"{name}: a symbolic link, expected a regular file")
        elif name in base_files:
            if base_files[name].stat().st_size != submitted_files[name].stat().st_size or (
                base_files[name].read_bytes() != submitted_files[name].read_bytes()
            ):
                errors.append(f"{name}: changed, but a submission may only add records")
        elif Path(name).parent.name != "results" or name.count("/") != 1 or not FILE_NAME.fullmatch(Path(name).name):
            errors.append(f"{name}: added, but a submission may only add records to results/")
    return errors


def _list_files(directory: Path) -> dict[str, Path]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return {path.relative_to(directory).as_posix(): path for path in paths}


def read_records_with_checks(directory: Path, is_published: bool, errors: list[str]) -> list[Record]:
    """Appends to `errors`. A published directory may hold no other file, and no record without a public source."""
    records = []
    for path in sorted(directory.glob("*" if is_published else "*.json")):
        if path.name in (".partial", rendering.FILE_NAME):
            continue
        try:
            if path.is_symlink() or not path.is_file() or path.suffix != ".json":
                raise InputError(f"{path.name} is not a regular .json file.")
            record = read_record(path)
        except InputError as error:
            errors.append(str(error))
            continue
        records.append(record)
        errors += [f"{path.name}: {error}" for error in find_file_name_errors(record, path)]
        try:
            if is_published:
                errors += [f"{path.name}: {message}" for message in find_source_errors(record)]
            errors += [f"{path.name}: {message}" for message in _find_record_errors(record)]
        except InputError as error:
            errors.append(f"{path.name}: {error}")
    return records


def _find_record_errors(record: Record) -> Iterator[str]:
    if record.definition.validation:
        yield "it has validation scores, but the leaderboard ranks test scores; evaluate without --validate"
        return
    if record.benchmark.startswith("data:"):
        yield "it was run on --data, but the leaderboard has only named benchmarks; evaluate with --benchmark"
        return
    try:
        loaded_benchmark = LoadedBenchmark.resolve(record.protocol, record.benchmark)
    except InputError:
        if packages := [source.package for source in record.sources if {"protocol", "benchmark"} & {*source.provides}]:
            yield (
                f"{record.protocol}: {record.benchmark} comes from the plugin {', '.join(packages)}, "
                "but the leaderboard has only the harness's own protocols and benchmarks"
            )
            return
        raise
    benchmark, protocol = loaded_benchmark.benchmark, loaded_benchmark.protocol
    recorded_settings = get_recorded_settings(record, type(protocol))
    if changes := [
        f"{key}={recorded_settings[key]} in place of {value}"
        for key, value in protocol.config
        if recorded_settings[key] != value
    ]:
        yield f"it does not describe {benchmark.name}: it has {', '.join(changes)}; omit --shots and --split"
        return
    recorded_identity = record.model_dump(
        mode="json", include=set(loaded_benchmark.identity), exclude={"definition": {"names_hash"}}
    )
    if recorded_identity != loaded_benchmark.identity or record.headline != loaded_benchmark.headline:
        yield f"it does not describe {benchmark.name} as that benchmark and its protocol are now defined"
    if record.seed not in benchmark.seeds:
        yield f"seed {record.seed} is not among the benchmark's, {list(benchmark.seeds)}"
    if (pinned_fingerprint := benchmark.get_pinned_fingerprint(record.seed)) not in (None, record.split.fingerprint):
        yield f"its fingerprint is not the pinned one, {pinned_fingerprint}"
    if record.pinned and pinned_fingerprint is None:
        yield "it claims a pinned fingerprint, and the benchmark has none"
    if random_weights := [name for name, sha256 in record.weights.items() if sha256 is None]:
        yield f"it was run with random weights in {', '.join(random_weights)}"
    if record.advantages.pretrained and not record.weights:
        yield "it declares pre-trained weights but gives no hash of them; call harness.used_weights"
    if record.weights and not (record.advantages.pretrained or record.advantages.auxiliary_models):
        yield "it used pre-trained weights without declaring them"
    if record.labels_used > record.split.counts["labeled"]:
        yield f"labels_used={record.labels_used} exceeds the split's {record.split.counts['labeled']} labels"

    if (record.ties or 0) > record.split.counts["test"]:
        yield "it has more ties than test images"

    class_count = len(record.split.classes)
    if has_oversized_matrix(record) or any(matrix.shape[0] != class_count for matrix in record.confusions.values()):
        yield "a confusion matrix has the wrong shape"
    else:
        yield from find_metric_errors(record, type(protocol))


def _find_consistency_errors(records: list[Record]) -> Iterator[str]:
    rows: dict[str, list[Record]] = defaultdict(list)
    splits: dict[tuple[str, str, str], Record] = {}
    for record in records:
        rows[record.row_key].append(record)
        reference = splits.setdefault((record.protocol, record.benchmark, record.split.fingerprint), record)
        if (reference.split, reference.definition) != (record.split, record.definition):
            yield f"{record.file_name}: its split or prompts differ from {reference.file_name}'s (same fingerprint)"
    for row in rows.values():
        first_record = min(row, key=lambda record: record.finished)
        attempts = {(record.seed, record.attempt) for record in row}
        for record in row:
            name = record.file_name
            # Tests verify the versions of the shipped methods, whose code may therefore differ between seeds.
            is_shipped = all(other.package == DISTRIBUTION_NAME for other in row)
            peers = (other for other in row if other.seed == record.seed or not is_shipped)
            earliest = min(peers, key=lambda other: other.finished)
            if (record.source_hash, record.kit_revision) != (earliest.source_hash, first_record.kit_revision):
                yield f"{name}: {first_record.file_name} has this version and settings; other code needs a new version"
            if record.attempt > 1 and (record.seed, record.attempt - 1) not in attempts:
                yield f"{name}: attempt {record.attempt - 1} is missing, and the first attempt is the one ranked"
            if missing_seeds := [seed for seed in _list_earlier_seeds(record) if (seed, 1) not in attempts]:
                yield f"{name}: seed {missing_seeds[0]} is missing; seeds are submitted in order, none dropped"


def _list_earlier_seeds(record: Record) -> tuple[int, ...]:
    try:
        seeds = find_benchmark(record).seeds
    except InputError:
        return ()
    return seeds[: seeds.index(record.seed)] if record.seed in seeds else ()
