"""DINOv2-small and logistic regression: `python first_answer_script.py DIRECTORY DEVICE [WEIGHTS_FILE]`.

It prints the cross-validated accuracy, and then the class of each image in `unlabeled/`.
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

directory, device, *weights = sys.argv[1:]
overlay = {"input_size": (3, 224, 224)} | ({"file": weights[0]} if weights else {})
model = timm.create_model("vit_small_patch14_dinov2.lvd142m", True, pretrained_cfg_overlay=overlay).eval().to(device)
preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@torch.no_grad()
def encode_files(paths: list[Path]) -> torch.Tensor:
    batches = torch.utils.data.DataLoader([preprocess(Image.open(path).convert("RGB")) for path in paths], 16)  # type: ignore[arg-type,var-annotated]
    return torch.cat([model(batch.to(device)).cpu() for batch in batches])


labeled = [path for path in sorted(Path(directory).glob("*/*")) if path.parent.name != "unlabeled"]
features, labels = encode_files(labeled), [path.parent.name for path in labeled]
classifier = LogisticRegression(max_iter=1000)
print(f"First answer: {100 * cross_val_score(classifier, features, labels, cv=3).mean():.1f}%", flush=True)
classifier.fit(features, labels)
for path in sorted(Path(directory).glob("unlabeled/*")):
    print(path, classifier.predict(encode_files([path]))[0])
