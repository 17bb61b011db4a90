"""Stock open_clip as the baselines use it: float32 weights, all tokens in every block, and text padded to 77 tokens."""

from collections.abc import Sequence

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baseline import Standardize
from harness.kit.clip.building import build_stock_model
from harness.kit.clip.model import describe_clip


class StockClip:
    def __init__(self, setting: str, device: torch.device) -> None:
        backbone = describe_clip(setting)
        self.size, self.device = backbone.size, device
        self.model = build_stock_model(backbone, backbone.size).to(device)
        self.tokenizer = open_clip.get_tokenizer(backbone.model)
        self.normalize = Standardize(backbone.mean, backbone.std).to(device)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        return self.tokenizer(list(texts)).to(self.device)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.model.encode_image(self.normalize(pixels)).float())

    def encode_prompted_images(self, pixels: Tensor, prompts: Tensor) -> Tensor:
        tower, batch_size, prompt_length = self.model.visual, len(pixels), prompts.shape[1]
        patches = tower.conv1(self.normalize(pixels)).flatten(2).mT
        tokens = torch.cat([tower.class_embedding.expand(batch_size, 1, -1), patches], 1) + tower.positional_embedding
        tokens = tower.ln_pre(torch.cat([tokens, prompts[0].expand(batch_size, -1, -1)], 1))
        for depth, block in enumerate(tower.transformer.resblocks):
            if 0 < depth < len(prompts):
                tokens = torch.cat([tokens[:, :-prompt_length], prompts[depth].expand(batch_size, -1, -1)], 1)
            tokens = block(tokens)
        return F.normalize((tower.ln_post(tokens[:, 0]) @ tower.proj).float())

    def encode_prompted_texts(self, token_ids: Tensor, prompts: Tensor) -> Tensor:
        """`token_ids` hold placeholders after the start token, which `prompts` replace."""

        def insert_prompts(tokens: Tensor, rows: Tensor) -> Tensor:
            return torch.cat([tokens[:, :1], rows.expand(len(token_ids), -1, -1), tokens[:, 1 + len(rows) :]], 1)

        model = self.model
        tokens = insert_prompts(model.token_embedding(token_ids), prompts[0]) + model.positional_embedding
        for depth, block in enumerate(model.transformer.resblocks):
            if 0 < depth < len(prompts):
                tokens = insert_prompts(tokens, prompts[depth])
            tokens = block(tokens, attn_mask=model.attn_mask)
        end_tokens = model.ln_final(tokens)[torch.arange(len(token_ids), device=token_ids.device), token_ids.argmax(1)]
        return F.normalize((end_tokens @ model.text_projection).float())

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """Has the name of the kit's CLIP method, which PromptSRC's loss calls."""
        return (self.model.logit_scale.exp() * images @ texts.T).float()
