from pathlib import Path
from typing import Annotated

from typer import Option
lazy from tabulate import tabulate

from harness.cli import options
from harness.utils.output_files import open_output
lazy from harness.results.markdown import escape_control_characters
lazy from harness.runner.configured_method import parse_overrides
lazy from harness.runner.splits import LoadedBenchmark, SeedSplit


def show_split(
    protocol: options.Protocol,
    benchmark: options.Benchmark = None,
    seed: Annotated[int, Option(metavar="N")] = 0,
    data: options.Data = None,
    shots: options.Shots = None,
    split: options.Split = None,
    validate: options.Validate = False,
    names: options.Names = None,
    template: options.Template = None,
    mirror: options.Mirror = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Write each image's id, role and label as a new CSV file."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a split's counts per class, and its fingerprint."""
    user_data = options.open_user_data(data, names, template, mirror, skip_unreadable, layout, group)
    loaded_benchmark = LoadedBenchmark.resolve(
        protocol, benchmark, user_data, shots, parse_overrides(split or [], "--split"), validate
    )
    seed_split = loaded_benchmark.create_split(seed)
    summary, pinned = seed_split.summary, bool(loaded_benchmark.benchmark.get_pinned_fingerprint(seed))
    if export:
        _export_split(seed_split, export)
    if as_json:
        fields = {"protocol": protocol, "benchmark": loaded_benchmark.name, "seed": seed, "pinned": pinned}
        fields |= {"validation": validate, "mislabeled": seed_split.mislabeled_count}
        options.print_json(fields | summary.model_dump(mode="json"))
        return
    rows: list[tuple[object, ...]] = list(
        zip(map(escape_control_characters, summary.classes), *summary.per_class.values(), strict=True)
    )
    if classless_count := summary.counts["unlabeled"] - sum(summary.per_class["unlabeled"]):
        rows.append(("(no class)", 0, classless_count, 0))
    headers = ["class", *(_name_role(role, validate) for role in summary.counts)]
    print(tabulate([*rows, ("(all)", *summary.counts.values())], headers, disable_numparse=[0]))
    print(f"\n{summary.num_known} known classes; {summary.left_out} images left out.")
    if seed_split.mislabeled_count:
        print(f"{seed_split.mislabeled_count} labeled images are given another class than their true one.")
    print(f"Fingerprint {summary.fingerprint} (seed {seed}, {'pinned' if pinned else 'unpinned'})")


def _name_role(role: str, validate: bool) -> str:
    return "validation" if validate and role == "test" else role


def _export_split(seed_split: SeedSplit, path: Path) -> None:
    loaded_benchmark, columns = seed_split.loaded_benchmark, {"label": seed_split.given_labels}
    if seed_split.mislabeled_count:
        columns["true_label"] = seed_split.labels
    ids, rows = loaded_benchmark.data.catalog.ids, [["id", "role", *columns]]
    for role, indices in seed_split.shuffled_indices.items():
        name = _name_role(role, loaded_benchmark.validation)
        rows += (
            [ids[index].tobytes().hex(), name, *(str(labels[index]) for labels in columns.values())]
            for index in indices
        )
    with open_output(path, "split", "--export") as file:
        file.write("".join(f"{','.join(row)}\n" for row in rows).encode())
