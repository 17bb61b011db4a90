"""The `harness` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import io
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from harness.cli import (
    check,
    compare,
    data,
    evaluate,
    export,
    leaderboard,
    listing,
    new_plugin,
    plot,
    predict,
    rerun,
    split,
    submit,
    suggest,
    sweep,
    table,
    tune,
)
from harness.cli.repeated_options import SingleValueCommand
from harness.utils.errors import HarnessError, describe_error
from harness.utils.files import DISTRIBUTION_NAME
from harness.utils.logging import logger

app = typer.Typer(
    help="With few labels, should you use unlabeled data, a pre-trained model, or both? Compare them on equal terms.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("evaluate")(evaluate.evaluate_methods)
app.command("suggest")(suggest.suggest_images)
app.command("compare")(compare.command)
app.command("predict")(predict.predict_images)
app.command("export")(export.export_model)
app.command("list")(listing.list_entries)
app.command("split")(split.show_split)
app.command("sweep")(sweep.run_sweep)
app.command("table")(table.print_table)
app.command("plot")(plot.write_plots)
app.command("tune")(tune.tune_method)
app.command("leaderboard")(leaderboard.command)
app.command("submit")(submit.submit_records)
app.command("rerun")(rerun.rerun_records)
app.command("new-plugin")(new_plugin.create_plugin)
app.command("check")(check.check_method)
app.add_typer(data.app, name="data")
for _command in (*app.registered_commands, *data.app.registered_commands):
    _command.cls = SingleValueCommand


def _print_version(requested: bool) -> None:
    if requested:
        print(f"harness {version(DISTRIBUTION_NAME)}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 for invalid input, 1 for a failed run, and 130 after an interruption."""
    # On Windows, redirected output is in a code page that lacks the tables' ▲, and most of the world's class names.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="harness")
    except (HarnessError, OSError) as error:
        logger.error(describe_error(error))
        sys.exit(error.exit_code if isinstance(error, HarnessError) else 1)
    except SystemExit as exit:
        if exit.code == 130:
            logger.info("Interrupted. Finished runs are kept, and the same command resumes the rest.")
        raise
