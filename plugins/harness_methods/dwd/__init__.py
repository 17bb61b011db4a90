"""DWD, Discriminator-Weighted Diffusion (Ban, Kong and Kim, NeurIPS 2024), as the authors' code (khtks/DWD) has it.

A class-conditional diffusion model redraws each pool image as a known class, and a classifier learns from the result.

Departures from that code:
- Each pool image gets its own weight, as in the paper; the code shuffles the images but not the weights.
- Latents are scaled for redrawing as they were for training; the code leaves that out.
- The autoencoder is trained here on the task's images, without perceptual and adversarial losses, and has attention
  only in its middle; the code downloads one. `autoencoder_steps = 0` diffuses pixels instead.
- The last denoiser and the last classifier are used; the code picks the denoiser by FID and tests throughout.
- The classifier normalizes pixels by the statistics of the task's own images, not by ImageNet's.
- DWD-UT is this package's FixMatch, whose pool also holds the labeled images.
- Training uses mixed precision where the hardware supports it, and photos are made square.
- `short` and `quick` shrink the run and the networks; records hold these settings.
"""

from harness_methods.dwd.method import DWD

__all__ = ["DWD"]
