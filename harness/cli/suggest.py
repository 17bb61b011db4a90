import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.suggestion.defaults import DEFAULT_BACKBONE, DEFAULT_COUNT
lazy from harness.suggestion.pipeline import open_directory, suggest
lazy from harness.suggestion.text_report import render_suggestions


def suggest_images(
    directory: Annotated[str, Argument(metavar="DIRECTORY", help="Your images, with some labels or none.")],
    count: Annotated[int, Option(metavar="N", help="How many images to suggest.")] = DEFAULT_COUNT,
    backbone: Annotated[
        str, Option(metavar="NAME", help="The model that compares images; see `harness list backbones`.")
    ] = DEFAULT_BACKBONE,
    ignore_directories: Annotated[
        bool, Option("--ignore-directories", help="The sub-directories are not classes: their images are unlabeled.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", help="Chooses the sample of a large pool.")] = 0,
    device: options.Device = None,
    layout: options.Layout = None,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    as_json: options.Json = False,
) -> None:
    """Choose the images to label next.

    It writes a table to fill in, which `harness compare DIRECTORY` reads, and a contact sheet of the images. Run it
    again for another round.
    """
    data_options = [argument for assignment in layout or [] for argument in ("--layout", assignment)]
    data_options += ["--group", group] if group else []
    data_options += ["--skip-unreadable"] * skip_unreadable
    # Whatever a plugin's backbone prints must not mix with the results.
    with redirect_stdout(sys.stderr):
        folder = open_directory(
            directory, layout=options.parse_layout_options(layout), group=group, skip_unreadable=skip_unreadable
        )
        suggestions = suggest(
            folder, count, backbone=backbone, ignore_directories=ignore_directories, seed=seed, device=device
        )
    if as_json:
        paths = {"table": str(suggestions.table), "contact_sheet": str(suggestions.contact_sheet)}
        options.print_json(
            [{"number": number, "file": str(file), **paths} for number, file in enumerate(suggestions.files, 1)]
        )
    else:
        print(render_suggestions(suggestions, ["harness", "compare", str(folder.path), *data_options]))
