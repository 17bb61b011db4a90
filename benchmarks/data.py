"""Synthetic substitutes for CIFAR, for photo directories, and for CLIP's weights."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
lazy import open_clip

import harness
from benchmarks.job import JobContext

# The real class names, because their token counts determine the text tower's cost.
CLASS_NAMES = {
    10: "airplane automobile bird cat deer dog frog horse ship truck",
    100: """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
    castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant
    flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree
    motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate
    poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider
    squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
    wardrobe whale willow_tree wolf woman worm""",
}
PHOTO_SHAPES = (500, 375), (375, 500), (500, 333)


def generate_small_images(count: int, seed: int = 0) -> np.ndarray:
    """Return uint8 `[count, 32, 32, 3]`: 4×4 color blocks with noise."""
    generator = np.random.default_rng(seed)
    patterns = generator.integers(224, size=(count, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    return patterns + generator.integers(32, size=patterns.shape, dtype=np.uint8)


class Cifar(harness.Dataset):
    """Uses the real dataset's name, because presets depend on it."""

    curated = True
    mirror = True

    def __init__(self, class_count: int, train_count: int, test_count: int | None = None) -> None:
        self.name, self.classes = f"cifar{class_count}", CLASS_NAMES[class_count].split()
        self.train_count, self.test_count = train_count, test_count or max(class_count, train_count // 5)
        self.version = f"synthetic {self.name} {self.train_count} {self.test_count}"

    def read(self) -> harness.Listing:
        return harness.Listing(self.classes, self._generate_samples())

    def _generate_samples(self) -> Iterator[harness.Sample]:
        total, chunk_size = self.train_count + self.test_count, 10_000
        for start in range(0, total, chunk_size):
            for index, image in enumerate(generate_small_images(min(chunk_size, total - start), seed=start), start):
                yield harness.Sample(image, index % len(self.classes), "train" if index < self.train_count else "test")


def write_photos(context: JobContext, count: int) -> Path:
    """Write ten class directories of JPEG files in common ImageNet shapes. A random patch makes each file unique."""
    root = context.directory / f"photos-{count}"
    if root.exists():
        return root
    names, generator = CLASS_NAMES[10].split(), np.random.default_rng(0)
    base_images = [
        Image.fromarray(pixels).resize(PHOTO_SHAPES[index % 3])
        for index, pixels in enumerate(generate_small_images(61))
    ]
    for index in range(count):
        photo, directory = base_images[index % len(base_images)], root / names[index % len(names)]
        photo.paste(Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype=np.uint8)), (160, 160))
        directory.mkdir(parents=True, exist_ok=True)
        photo.save(directory / f"{index}.jpg", quality=90)
    os.sync()  # Flush now, so that these writes do not slow the first timed implementation.
    return root


def get_backbone_name(context: JobContext) -> str:
    if not context.is_tiny:
        return "ViT-B-16-quickgelu:random"
    open_clip.add_model_config(Path(__file__).parents[1] / "tests" / "tiny_clip_configs")
    return "tiny-clip:random"
