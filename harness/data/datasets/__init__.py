"""The published data sets, registered like any plugin's."""

from harness.api.hooks import Lazy, hookimpl

_DATASETS = {
    "digits": ("digits:Digits", "scikit-learn's 1,797 handwritten digits; no download"),
    "cifar10": ("cifar:Cifar10", "60,000 photos of 32 px in 10 classes"),
    "cifar100": ("cifar:Cifar100", "60,000 photos of 32 px in 100 classes"),
    "stl10": ("stl10:Stl10", "13,000 photos of 96 px in 10 classes, and 100,000 without labels"),
    "stl10-labeled": ("stl10:Stl10Labeled", "STL-10 without its unlabeled part"),
    "tiny-imagenet": ("imagenet:TinyImageNet", "110,000 photos of 64 px in 200 classes"),
    "imagenet": ("imagenet:ImageNet", "1.3 million photos in 1,000 classes; manual download"),
    "imagenet30": ("imagenet:ImageNet30", "42,000 photos in 30 classes; manual download"),
    "imagenet100": ("imagenet:ImageNet100", "ORCA's 100 classes of ImageNet"),
    "imagenet100-gcd": ("imagenet:ImageNet100Gcd", "GCD's 100 classes of ImageNet"),
    "imagenet127": ("imagenet:ImageNet127", "ImageNet merged into 127 classes of very unequal size"),
    "cub": ("fine_grained:Cub", "11,788 photos of 200 bird species"),
    "cars": ("fine_grained:Cars", "16,185 photos of 196 car models; manual download"),
    "flowers102": ("fine_grained:Flowers102", "8,189 photos of 102 kinds of flower"),
}


@hookimpl
def harness_datasets() -> list[Lazy]:
    return [Lazy(name, f"{__name__}.{target}", summary) for name, (target, summary) in _DATASETS.items()]
