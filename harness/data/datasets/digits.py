"""The UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn ships."""

import numpy as np
lazy from sklearn.datasets import load_digits

from harness.api.dataset import Dataset, Listing, Sample


class Digits(Dataset):
    name = "digits"
    template = 'a photo of the number: "{}".'
    curated = True
    holdout = 50

    @property
    def cache_version(self) -> str:
        """The images never change, and hashing them would import scikit-learn in every command."""
        return self.version

    def read(self) -> Listing:
        digits = load_digits()
        pixels = (digits.images.astype(np.int64) * 255 + 8) // 16
        samples = [Sample(pixels[index].astype(np.uint8), int(label)) for index, label in enumerate(digits.target)]
        return Listing([str(digit) for digit in range(10)], samples)
