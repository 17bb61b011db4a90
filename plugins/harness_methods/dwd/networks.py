"""The denoiser and the discriminator. Both take latents of three channels."""

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from harness.kit.networks import ResNet, WideResNet
from harness_methods.dwd.config import DWDConfig

HEAD_COUNT = 8
TIME_SCALE = 999
PROJECTION_DIM = 128


class Denoiser(nn.Module):
    """ε_θ(z, t, c): the U-Net of guided diffusion. The class `no_class` stands for ∅."""

    def __init__(self, config: DWDConfig, num_classes: int) -> None:
        super().__init__()
        self.no_class = num_classes
        embedding_dim = 4 * config.denoiser_width
        self.embed_class = nn.Sequential(
            nn.Embedding(num_classes + 1, embedding_dim, padding_idx=self.no_class),
            nn.Linear(embedding_dim, embedding_dim),
            nn.SiLU(),
            nn.Linear(embedding_dim, embedding_dim),
        )
        attends = [level < config.attention_levels for level in range(len(config.denoiser_multipliers))]
        self.unet = UNet2DModel(
            block_out_channels=[config.denoiser_width * multiplier for multiplier in config.denoiser_multipliers],
            down_block_types=[
                "AttnDownBlock2D" if has_attention else "ResnetDownsampleBlock2D" for has_attention in attends
            ],
            up_block_types=[
                "AttnUpBlock2D" if has_attention else "ResnetUpsampleBlock2D" for has_attention in reversed(attends)
            ],
            layers_per_block=config.denoiser_blocks,
            downsample_type="resnet",
            upsample_type="resnet",
            resnet_time_scale_shift="scale_shift",
            # With scale and shift, the middle attention is otherwise left without its normalization.
            attn_norm_num_groups=32,
            class_embed_type="identity",
        )
        last_layers = [self.unet.conv_out]
        for module in self.unet.modules():
            if isinstance(module, Attention):
                # diffusers fixes the width of a head, where guided diffusion fixes their number.
                module.heads = HEAD_COUNT
                last_layers.append(module.to_out[0])
            elif isinstance(module, ResnetBlock2D):
                last_layers.append(module.conv2)
        for layer in last_layers:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, latents: Tensor, times: Tensor, classes: Tensor) -> Tensor:
        return self.unet(latents, TIME_SCALE * times, self.embed_class(classes)).sample.float()

    def predict_guided(self, latents: Tensor, times: Tensor, classes: Tensor, guidance: float) -> Tensor:
        """Classifier-free guidance, with both passes in one batch."""
        both = torch.cat([classes, torch.full_like(classes, self.no_class)])
        conditional, unconditional = self(latents.repeat(2, 1, 1, 1), times.repeat(2), both).chunk(2)
        return conditional + guidance * (conditional - unconditional)


class Discriminator(nn.Module):
    """d(z): the probability that a clean latent shows a known class."""

    def __init__(self, config: DWDConfig) -> None:
        super().__init__()
        self.network = (
            ResNet(PROJECTION_DIM, small_images=False)
            if config.discriminator == "resnet-18"
            else WideResNet(PROJECTION_DIM, depth=10, width=1, first_stride=2)
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Linear(PROJECTION_DIM, PROJECTION_DIM),
            nn.BatchNorm1d(PROJECTION_DIM),
            nn.ReLU(),
            nn.Linear(PROJECTION_DIM, 1),
        )

    def forward(self, latents: Tensor) -> Tensor:
        return self.head(F.normalize(self.network(latents))).float().sigmoid().squeeze(1)
