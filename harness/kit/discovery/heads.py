"""The trainable modules on top of the frozen layers. Saved models hold their import paths and attribute names."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from harness.kit.backbones import Backbone
from harness.kit.clip import ImageTower, TextTower
from harness.kit.pretrained.modules import disable_autocast

EMBEDDING_DIM = 256


def build_last_block(backbone: Backbone) -> nn.Module:
    """A copy of the backbone's last layers, from tokens to features, in which only the transformer block is trained."""
    layers = backbone.build_trainable("last_block")
    _block, *output_layers = layers.children()
    for layer in output_layers:
        layer.requires_grad_(False)
    return layers.eval()


class TunedTop(nn.Module):
    """A copy of a CLIP tower's last block, final norm and projection. The block and the projection are trained.

    Its input has the pooled token first. Text is padded with rows of zeros.
    """

    def __init__(self, tower: ImageTower | TextTower) -> None:
        super().__init__()
        self.block = tower.trainable_last_block()
        self.head = copy.deepcopy(tower.head)
        self.head.projection.requires_grad_(True)
        self.width: int = self.head.projection.out_features
        self.padded = isinstance(tower, TextTower)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).any(2)[:, None] if self.padded else None
        return self.head(self.block(tokens, tokens[:, :1], mask)[:, 0])


class CosineClassifier(nn.Module):
    """The cosine between a feature and one learned direction per output, times a gain that starts at 1."""

    def __init__(self, feature_dim: int, num_outputs: int, learn_gains: bool = False) -> None:
        super().__init__()
        bound = feature_dim**-0.5
        self.directions = nn.Parameter(torch.empty(num_outputs, feature_dim).uniform_(-bound, bound))
        self.gains = nn.Parameter(torch.ones(num_outputs), requires_grad=learn_gains)

    def forward(self, features: Tensor) -> Tensor:
        return self.gains * compute_cosines(features, self.directions)


def compute_cosines(first: Tensor, second: Tensor) -> Tensor:
    """`[len(first), len(second)]`, in float32: small temperatures would magnify bf16's rounding errors."""
    with disable_autocast(first.device):
        return F.normalize(first.float()) @ F.normalize(second.float()).T


def build_projector(feature_dim: int, hidden_dim: int) -> nn.Sequential:
    """DINO's projection head, which gives the embeddings for the contrastive losses."""
    shapes = (feature_dim, hidden_dim), (hidden_dim, hidden_dim), (hidden_dim, EMBEDDING_DIM)
    first, second, third = layers = [nn.Linear(*shape) for shape in shapes]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), third)


@torch.no_grad()
def reorder_novel_outputs(classifiers: Sequence[CosineClassifier], similarities: Tensor, num_known: int) -> None:
    """Match novel outputs to novel classes by `similarities` `[classes, outputs]`, and move each to its class's index.

    A method that declares novel class names must order its outputs like them. Matched accuracies do not change.
    """
    _, output_indices = linear_sum_assignment(similarities[num_known:, num_known:].cpu().numpy(), maximize=True)
    for classifier in classifiers:
        for parameter in classifier.parameters():
            parameter[num_known:] = parameter[num_known:][torch.from_numpy(output_indices)]
