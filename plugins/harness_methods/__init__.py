"""The shipped methods, registered like any plugin's. Each is imported only when it runs."""

from typing import Any

import harness
from harness_methods.backbones import BACKBONES

_LABELS_ONLY = harness.Advantages(class_count=False, unlabeled=False)
_POOL = harness.Advantages()
_PROMPTS = harness.Advantages(pretrained=True, class_names=True, novel_class_names=True, unlabeled=False)
_PROBE = harness.Advantages(pretrained=True, class_count=False, unlabeled=False)
_TRANSDUCTIVE = harness.Advantages(pretrained=True, class_names=True, novel_class_names=True)
_TUNED = harness.Advantages(pretrained=True)
_TUNED_ON_KNOWN = harness.Advantages(pretrained=True, class_count=False)
_GUIDED = harness.Advantages(
    pretrained=True, class_names=True, novel_class_names=True, auxiliary_models=("ViT-H-14:laion2b_s32b_b79k",)
)

_METHODS = [
    ("supervised", "Supervised", "FixMatch's network on the labels alone", _LABELS_ONLY),
    ("fixmatch", "FixMatch", "Confident pseudo-labels across weak and strong views", _POOL),
    ("freematch", "FreeMatch", "FixMatch with thresholds that adapt to each class", _POOL),
    ("dwd", "DWD", "A diffusion model redraws the pool as known classes", _POOL),
    ("owmatch", "OwMatch", "Sinkhorn self-labels that find novel classes", _POOL),
    ("ccl", "CCL", "Contrastive learning with estimated class priors", harness.Advantages(class_count=False)),
    ("zsclip", "ZeroShotClip", "CLIP with the class names, untrained", _PROMPTS),
    ("linear_probe", "LinearProbe", "Logistic regression on frozen features", _PROBE),
    ("gda", "Gda", "Gaussians on frozen features, added to the zero-shot logits", _PROMPTS),
    ("transclip", "TransClip", "A text-guided mixture and graph on the pool's frozen features", _TRANSDUCTIVE),
    ("hybrid", "Hybrid", "Names, labels and the pool together, on frozen features", _TRANSDUCTIVE),
    ("coop", "CoOp", "CLIP with a learned text context", _PROMPTS),
    ("promptsrc", "PromptSRC", "CLIP with deep, self-regulated prompts", _PROMPTS),
    ("finessl", "FineSSL", "Visual prompts and pseudo-labels with balanced margins", _TUNED_ON_KNOWN),
    ("simgcd", "SimGCD", "Self-distilled clusters on a backbone's last block", _TUNED),
    ("textgcd", "TextGCD", "Images and retrieved captions teach each other", _GUIDED),
    ("cscowssl", "CscOwssl", "Open-world tuning with margins between class texts", _GUIDED),
]

_BACKBONE_PAIRS = (
    {"backbone": "dinov2-small", "text_backbone": "clip-b32"},
    {"backbone": "dinov2-base@168", "text_backbone": "siglip2-base"},
)
_UNNAMED_PAIRS = tuple({**pair, "use_names": False} for pair in _BACKBONE_PAIRS)
# The first gives the first answer. The others come from the pairs, so they cost no further encoding.
_IMAGE_BACKBONES = ({"backbone": "dinov2-small@112"}, *({"backbone": pair["backbone"]} for pair in _BACKBONE_PAIRS))
_TEXT_BACKBONES = tuple({"backbone": pair["text_backbone"]} for pair in _BACKBONE_PAIRS)

# Each method's `compare_tags`, `sort_order` and `compare_settings`.
_COMPARE_DECLARATIONS: dict[str, tuple[Any, ...]] = {
    "zsclip": (("known_classes", "novel_classes"), 10, _TEXT_BACKBONES),
    "linear_probe": (("known_classes",), 20, _IMAGE_BACKBONES),
    "gda": ((), 30, _BACKBONE_PAIRS),
    "transclip": ((), 40, _BACKBONE_PAIRS),
    "hybrid": (("known_classes", "novel_classes"), 50, (*_BACKBONE_PAIRS, *_UNNAMED_PAIRS)),
    "coop": (("known_classes", "novel_classes"), 60),
    "fixmatch": (("known_classes",), 70),
    "simgcd": (("novel_classes",), 70),
    "ccl": (("imbalanced",), 80),
    "dwd": (("outliers",), 80),
    "owmatch": (("novel_classes",), 80),
}


@harness.hookimpl
def harness_methods() -> list[harness.Lazy]:
    return [
        harness.Lazy(name, f"{__name__}.{name}:{cls}", summary, uses, *_COMPARE_DECLARATIONS.get(name, ()))
        for name, cls, summary, uses in _METHODS
    ]


@harness.hookimpl
def harness_backbones() -> list[harness.BackboneSpec]:
    return list(BACKBONES)


@harness.hookimpl
def harness_trackers() -> list[harness.Lazy]:
    target = f"{__name__}.tensorboard_tracker:TensorBoardTracker"
    return [harness.Lazy("tensorboard", target, "Event files for TensorBoard")]
