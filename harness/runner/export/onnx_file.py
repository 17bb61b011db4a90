"""Converting a model's graph to ONNX, and writing it with its metadata."""

import json
import logging
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
lazy from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from harness.api.method import Method
from harness.runner.export.graph import ExportGraph
from harness.runner.saved_model import Model, load
from harness.utils.errors import InputError
from harness.utils.files import DISTRIBUTION_NAME, expand_user
from harness.utils.output_files import open_output

# The oldest that PyTorch writes without conversion, so that most runtimes accept it.
OPSET_VERSION = 18
# Protocol Buffers allow 2 GiB, which must also hold the graph.
MAX_WEIGHT_BYTES = 2_100_000_000
INPUT_NAME = "images"


def export_model(
    model: Model | str | Path,
    output: str | Path | None = None,
    *,
    method: str | type[Method] | None = None,
    allow_changed_code: bool = False,
) -> Path:
    """Write a model that is a head on frozen backbones as one ONNX file, and return its path.

    `output` defaults to the model's file with the suffix `.onnx`. `method` and `allow_changed_code` are `load`'s.
    """
    if not find_spec("onnxscript"):
        raise InputError(
            "Exporting needs the extra `onnx`. In the harness's source directory, run: pip install '.[onnx]'"
        )
    if not isinstance(model, Model):
        model_path = expand_user(model)
        model = load(model_path, method=method, device="cpu", allow_changed_code=allow_changed_code)
        output = output or model_path.with_suffix(".onnx")
    if not output:
        raise InputError("A loaded model has no file name to derive the output from. Pass output='model.onnx'.")
    if (path := expand_user(output)).suffix.lower() != ".onnx":
        raise InputError(f"The output is an ONNX file, but is named {path.name}. End it in .onnx.")
    with open_output(path, "ONNX", "--output") as file:
        file.write(_convert_to_onnx(ExportGraph(model)))
    return path


@torch.no_grad()
def _convert_to_onnx(graph: ExportGraph) -> bytes:
    model = graph.model
    # The tracer would take a dimension of 1 for a constant, and equal dimensions for one variable.
    example = torch.zeros(2, 37, 53, 3, dtype=torch.uint8, device=model.device)
    for library in ("onnxscript", "onnx_ir"):  # They warn of each optimization that they skip.
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=[INPUT_NAME],
            output_names=graph.output_names,
            dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"Cannot export this {model.method.name} model: PyTorch cannot convert it: {reason}") from None
    assert program is not None
    onnx_model = program.model
    byte_count = sum(value.const_value.nbytes for value in onnx_model.graph.initializers.values() if value.const_value)
    if byte_count > MAX_WEIGHT_BYTES:
        raise InputError(
            f"Cannot export this {model.method.name} model: its weights take {byte_count / 1e9:.1f} GB, and one ONNX "
            f"file holds at most {MAX_WEIGHT_BYTES / 1e9:.1f} GB."
        )
    # The nodes' metadata holds stack traces with absolute paths.
    ClearMetadataAndDocStringPass()(onnx_model)
    output_shape = onnx_model.graph.outputs[0].shape
    output_count = output_shape[1] if output_shape else None
    assert isinstance(output_count, int)
    onnx_model.metadata_props.update(_build_metadata(graph, output_count))
    return program.model_proto.SerializeToString()


def _build_metadata(graph: ExportGraph, output_count: int) -> dict[str, str]:
    model = graph.model
    metadata = {
        "classes": json.dumps([model.get_output_name(output) for output in range(output_count)]),
        "input": f"{INPUT_NAME}: uint8 [batch, height, width, 3], RGB, of any size. Apply the EXIF orientation, and "
        "composite transparent images on white. The graph resizes and normalizes.",
        "outputs": "probabilities: float32 [batch, classes], in the order of `classes`.",
        "method": model.method.name,
        "backbones": json.dumps([backbone.name for backbone in graph.backbones]),
        "harness_version": version(DISTRIBUTION_NAME),
    }
    if graph.rejector:
        metadata["outputs"] += " rejected: bool [batch], whether the image shows none of the classes."
    if model.transform.intensity_range:
        metadata["intensity_range"] = json.dumps(model.transform.intensity_range)
        metadata["input"] += " Scale images of more than 8 bits linearly from `intensity_range` to 0 to 255."
    return metadata
