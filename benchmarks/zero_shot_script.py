"""Zero-shot accuracy with stock open_clip: `python zero_shot_script.py DIRECTORY MODEL WEIGHTS DEVICE DTYPE`."""

import sys

import open_clip
import torch
from torchvision.datasets import ImageFolder

directory, model_name, weights, device, dtype = sys.argv[1:]
model, _, preprocess = open_clip.create_model_and_transforms(model_name, weights, device=device)
dataset = ImageFolder(directory, preprocess)
tokens = open_clip.get_tokenizer(model_name)([f"a photo of a {name}." for name in dataset.classes])
with torch.no_grad(), torch.autocast(torch.device(device).type, getattr(torch, dtype), enabled=dtype != "float32"):
    texts = model.eval().encode_text(tokens.to(device), normalize=True)
    batches = torch.utils.data.DataLoader(dataset, 256 if "cuda" in device else 16)
    predictions = torch.cat([(model.encode_image(images.to(device)) @ texts.T).argmax(1) for images, _ in batches])
print(100 * (predictions.cpu() == torch.tensor(dataset.targets)).float().mean().item())
