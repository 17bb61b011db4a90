import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.utils.errors import InputError
from harness.utils.files import expand_user
lazy from harness.runner import predict, saved_model, sorting
lazy from harness.utils import hardware
lazy from harness.utils.logging import logger


def predict_images(
    model: Annotated[Path, Argument(help="A model saved by `harness compare` or `harness evaluate --save-models`.")],
    images: Annotated[list[Path], Argument(help="Image files, and directories to search recursively.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write the CSV here, and not to standard output.")
    ] = None,
    always_classify: Annotated[
        bool, Option("--always-classify", help="Give every image a class, even one that shows none of the classes.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column with each class's probability.")
    ] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Also copy the images into a directory for each class.")
    ] = None,
    link: Annotated[bool, Option("--link", help="With --sort-into: make symbolic links instead of copies.")] = False,
    min_confidence: Annotated[
        float | None, Option(help="With --sort-into: images below this go to _low_confidence. By default 0.7.")
    ] = None,
    method: options.ModelMethod = None,
    allow_changed_code: options.AllowChangedCode = False,
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="Leave out damaged images.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Label images with a saved model.

    It writes a CSV of file, class, confidence and nearest_class. The class is empty for an image that shows none of
    the classes.
    """
    if not sort_into and (link or min_confidence is not None):
        raise InputError("--link and --min-confidence need --sort-into.")
    threshold = sorting.DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence
    sorter = sorting.ImageSorter(expand_user(sort_into), link, threshold) if sort_into else None
    with predict.open_predictions_file(expand_user(output)) if output else nullcontext(sys.stdout.buffer) as file:
        # stdout is reserved for the results, so a method's output goes to stderr.
        with redirect_stdout(sys.stderr):
            files = sorter.find_images(images) if sorter else predict.find_images(images)
            loaded_model = saved_model.load(model, method=method, device=device, allow_changed_code=allow_changed_code)
            with hardware.configure_device(loaded_model.device):
                predictions = predict.predict(
                    loaded_model,
                    files,
                    skip_unreadable=skip_unreadable,
                    always_classify=always_classify,
                    probabilities=probabilities,
                )
        if output or not as_json:
            predict.write_predictions(file, predictions)
    if output:
        logger.info(f"Wrote {len(predictions):,} predictions to {output}.")
    if as_json:
        options.print_json(predict.build_json_rows(predictions))
    if sorter:
        sorter.sort_predictions(predictions, loaded_model.classes)
