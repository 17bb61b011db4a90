"""A limit on the number of unlabeled images that a method encodes."""

import numpy as np

from harness.api.images import Images
from harness.api.settings import Config, added_setting


class PoolSizeConfig(Config):
    max_pool_size: int | None = added_setting(None, ge=1)
    """Use at most this many unlabeled images. By default all are used."""

    def select_pool(self, unlabeled: Images) -> Images:
        """The `max_pool_size` images with the smallest ids, in their original order.

        An id is a hash of the pixels, so this is a uniform sample, and overlapping pools share most cached features.
        """
        if self.max_pool_size is None or len(unlabeled) <= self.max_pool_size:
            return unlabeled
        return unlabeled[np.sort(np.lexsort(unlabeled.ids.T[::-1])[: self.max_pool_size])]
