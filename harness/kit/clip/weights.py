"""Download, read and identify open_clip checkpoints."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.constants import HF_SAFE_WEIGHTS_NAME, HF_WEIGHTS_NAME
from open_clip.factory import load_state_dict

from harness.kit.pretrained.downloads import download_weights
from harness.utils.errors import InputError, report_download_failure

State = dict[str, torch.Tensor]

# `compute_fingerprint` of OpenAI's published weights, which need QuickGELU.
OPENAI_FINGERPRINTS = {
    "2ed46fddc7e81960": "ViT-B-16",
    "c1837998c38c994b": "ViT-B-32",
    "bde0f11fa9b4de5b": "ViT-L-14",
    "15b9fbba42c81889": "RN50",
}


def download_tag(model: str, tag_config: dict[str, Any]) -> Path:
    """The weights file of a published tag of `model`."""
    repository, _, filename = tag_config.get("hf_hub", "").rpartition("/")
    if not repository:
        hint = f"Get the weights from {tag_config['url']}, and pass --set backbone={model}:/path/to/the/file"
        with report_download_failure(f"the weights of {model}", hint):
            return Path(open_clip.download_pretrained(tag_config))
    if filename:
        return download_weights(repository, [str(Path(filename).with_suffix(".safetensors")), filename], model)
    return download_weights(repository, [HF_SAFE_WEIGHTS_NAME, HF_WEIGHTS_NAME], model)


def read_state(path: Path) -> State:
    """The tensors in a file. No code in it is run."""
    try:
        if _is_torchscript(path):
            raise InputError(
                f"{path.name} is a TorchScript archive, which cannot be read without running its code. For OpenAI's "
                "own .pt files, name the model instead, as in backbone=ViT-B-16:openai, which has the same weights."
            )
        state = load_state_dict(str(path))
        if not state or not all(isinstance(value, torch.Tensor) for value in state.values()):
            raise ValueError("it holds something other than named tensors")
    except InputError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise InputError(
            f"Cannot read {path} as a safetensors file or a PyTorch state dict ({type(error).__name__}). "
            "If it was downloaded, delete it and download it again."
        ) from None
    if any(key.startswith("vision_model.") for key in state):
        raise InputError(f"{path.name} is in the layout of `transformers`. Use the model's {HF_SAFE_WEIGHTS_NAME}.")
    return state


def _is_torchscript(path: Path) -> bool:
    if path.suffix == ".safetensors" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def compute_fingerprint(state: State) -> str | None:
    """A hash of the text projection that survives a change of file format, or of precision down to bf16."""
    if "text_projection" not in state:
        return None
    rounded = state["text_projection"].to(torch.bfloat16).contiguous().view(torch.uint8)
    return hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:16]


def is_openai_checkpoint(state: State) -> bool:
    return compute_fingerprint(state) in OPENAI_FINGERPRINTS


def find_matching_models(state: State) -> list[str]:
    """The architectures, among the classic ones, whose tensors have these names and shapes."""
    shapes = {key: value.shape for key, value in state.items()}
    matches = []
    for model in open_clip.list_models():
        config = open_clip.get_model_config(model)
        text = config.get("text_cfg", {})
        if model.endswith("-quickgelu") or not _is_classic(config):
            continue
        # This shape excludes most models without building them.
        if shapes.get("text_projection") != (text.get("width", 512), config["embed_dim"]):
            continue
        with torch.device("meta"):
            meta_model = open_clip.CLIP(**config)
        if shapes == {key: value.shape for key, value in meta_model.state_dict().items()}:
            matches.append(model)
    return matches


def _is_classic(config: dict[str, Any]) -> bool:
    """A ViT or ResNet of open_clip's own, with CLIP's original text tower."""
    return (
        set(config) - {"quick_gelu"} == {"embed_dim", "vision_cfg", "text_cfg"}
        and "timm_model_name" not in config["vision_cfg"]
        and set(config["text_cfg"]) <= {"context_length", "vocab_size", "width", "heads", "layers"}
    )
