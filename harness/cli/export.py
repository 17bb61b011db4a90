import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
lazy from harness.runner.export import onnx_file


def export_model(
    model: Annotated[Path, Argument(help="A model saved by `harness compare` or `harness evaluate --save-models`.")],
    output: Annotated[
        Path | None, Option(metavar="FILE.onnx", dir_okay=False, help="By default, the model's name with .onnx.")
    ] = None,
    method: options.ModelMethod = None,
    allow_changed_code: options.AllowChangedCode = False,
    as_json: options.Json = False,
) -> None:
    """Write a saved model as one ONNX file.

    The file holds the preprocessing and the class names. The model must be a head on frozen backbones.
    """
    # stdout is reserved for the result, so a method's output goes to stderr.
    with redirect_stdout(sys.stderr):
        path = onnx_file.export_model(model, output, method=method, allow_changed_code=allow_changed_code)
    if as_json:
        options.print_json({"file": str(path), "bytes": path.stat().st_size})
    else:
        print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB).")
