"""The short names of the backbones that are known to work with the declared dependencies."""

import harness

BACKBONES = (
    harness.BackboneSpec(
        name="clip-b16",
        model="ViT-B-16-quickgelu:openai",
        patch_size=16,
        parameter_count=86_000_000,
        license="MIT",
        has_text_encoder=True,
        summary="OpenAI's CLIP ViT-B/16, the default.",
        int8_by_default=True,
    ),
    harness.BackboneSpec(
        name="clip-b32",
        model="ViT-B-32-quickgelu:openai",
        patch_size=32,
        parameter_count=88_000_000,
        license="MIT",
        has_text_encoder=True,
        summary="OpenAI's CLIP ViT-B/32, with a quarter of the tokens.",
        int8_by_default=True,
    ),
    harness.BackboneSpec(
        name="siglip2-base",
        model="ViT-B-16-SigLIP2:webli",
        patch_size=16,
        parameter_count=93_000_000,
        license="Apache-2.0",
        has_text_encoder=True,
        summary="SigLIP 2 ViT-B/16, with a multilingual text encoder.",
        int8_by_default=True,
    ),
    harness.BackboneSpec(
        name="dinov2-small",
        model="timm/vit_small_patch14_dinov2.lvd142m@224",
        patch_size=14,
        parameter_count=22_000_000,
        license="Apache-2.0",
        summary="DINOv2 ViT-S/14.",
        int8_by_default=True,
    ),
    harness.BackboneSpec(
        name="dinov2-base",
        model="timm/vit_base_patch14_reg4_dinov2.lvd142m@224",
        patch_size=14,
        parameter_count=86_000_000,
        license="Apache-2.0",
        summary="DINOv2 ViT-B/14 with registers.",
        int8_by_default=True,
    ),
)
