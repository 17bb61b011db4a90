"""The input tokens `[N, L, W]` of a backbone's last block, which need no gradient: computed on demand, or cached."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from harness.api.images import Images
from harness.kit import augment
from harness.kit.backbones import Backbone
from harness.kit.batches import gather_rows
from harness.kit.clip import Clip, ImageTower
from harness.kit.networks import Normalize
from harness.kit.parallel import parallel_map
from harness.utils import hardware
from harness.utils.errors import InputError
from harness.utils.logging import show_progress

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_FRACTION = 0.875
CHUNK_SIZES = {"cpu": 32, "cuda": 256}
VIEW_CACHE_LIMIT_BYTES = 8 << 30

type RowLoader = Callable[[Tensor], Tensor]
"""Maps host indices to one row per index, such as an image's tokens."""
type ViewSampler = Callable[[Tensor, int], Tensor]
"""Maps host indices and a view count to random views: every index's first view, then every second, and so on."""


def build_view_sampler(backbone: Backbone, images: Images, mirror: bool) -> ViewSampler:
    """SimGCD's training view: a random square of the image after enlarging it by 8/7."""
    pixels, shapes = images.uncropped()
    encode, uncropped_size = _build_encoder(backbone), _get_uncropped_size(backbone)

    def sample_views(indices: Tensor, view_count: int) -> Tensor:
        # Repeat the pixels and not the indices, so that a streamed photo is read once.
        batch = torch.cat([gather_rows(pixels, indices)] * view_count)
        batch_shapes = gather_rows(shapes, indices).repeat(view_count, 1)
        return encode(
            augment.random_crop(batch, backbone.size, resize_to=uncropped_size, shapes=batch_shapes, mirror=mirror)
        )

    return sample_views


def build_center_crop_loader(backbone: Backbone, images: Images) -> RowLoader:
    """SimGCD's test view: the central square of the enlarged image."""
    encode, uncropped_size = _build_encoder(backbone), _get_uncropped_size(backbone)
    start = round((uncropped_size - backbone.size) / 2)
    crop = slice(start, start + backbone.size)
    return lambda indices: encode(images[indices].pixels(uncropped_size)[..., crop, crop])


def build_pair_loader(
    sample_views: ViewSampler, image_count: int, device: torch.device, cached_view_count: int | None
) -> RowLoader:
    """Two views per index, first views before second views: new ones, or two distinct ones from a view cache."""
    if cached_view_count is None:
        return lambda indices: sample_views(indices, 2)

    def load_view(cache_indices: Tensor) -> Tensor:
        return sample_views(cache_indices % image_count, 1).to(torch.bfloat16)

    row_count = cached_view_count * image_count
    byte_count = row_count * _count_row_elements(load_view) * torch.bfloat16.itemsize
    if byte_count > VIEW_CACHE_LIMIT_BYTES:
        raise InputError(
            f"view_bank={cached_view_count} on {image_count} images would take {byte_count / 2**30:.0f} GiB, and the "
            f"limit is {VIEW_CACHE_LIMIT_BYTES >> 30} GiB. Lower view_bank, max_labeled or max_unlabeled, or set "
            "view_bank=null."
        )
    view_cache = collect_rows(load_view, row_count, device, "caching views")

    def load_pairs(indices: Tensor) -> Tensor:
        first_views = torch.randint_like(indices, cached_view_count)
        second_views = (first_views + torch.randint_like(indices, 1, cached_view_count)) % cached_view_count
        cache_indices = torch.cat([first_views, second_views]) * image_count + indices.repeat(2)
        # On a CPU, `index_select` copies these large rows three times as fast as `gather_rows`.
        return view_cache.index_select(0, hardware.upload(cache_indices, device))

    return load_pairs


def cache_tokens(load_tokens: RowLoader, row_count: int, device: torch.device) -> RowLoader:
    """Cache a deterministic loader's rows if they fit on the device. Otherwise return the loader itself."""
    if row_count and hardware.fits_on(device, row_count * _count_row_elements(load_tokens) * torch.float32.itemsize):
        return partial(gather_rows, collect_rows(load_tokens, row_count, device, "encoding the pool"))
    return load_tokens


@torch.no_grad()
def collect_rows(load_rows: RowLoader, row_count: int, device: torch.device, title: str | None = None) -> Tensor:
    """All `row_count` > 0 rows, loaded in chunks. With a `title`, progress is shown."""
    result = None
    for indices in _iterate_chunks(row_count, device, title):
        rows = load_rows(indices)
        result = rows.new_empty(row_count, *rows.shape[1:]) if result is None else result
        result[hardware.upload(indices, device)] = rows
    assert result is not None
    return result


@torch.no_grad()
def encode_clip_tokens(tower: ImageTower, inputs: Tensor, batch_size: int) -> Tensor:
    """The last block's input for normalized images."""
    return parallel_map(tower.trunk, inputs.split(batch_size))


def _build_encoder(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    """From uint8 squares to tokens. As in the papers' code, CLIP's image tower gets ImageNet's normalization."""
    if isinstance(backbone, Clip):
        with suppress(InputError):  # Raised for an open_clip model with another image tower, such as SigLIP.
            tower, normalize = backbone.image_tower, Normalize(IMAGENET_MEAN, IMAGENET_STD).to(backbone.device)
            return lambda pixels: encode_clip_tokens(tower, normalize(pixels), backbone.batch_size)
    return partial(backbone.encode_frozen, finetune="last_block")


def _iterate_chunks(row_count: int, device: torch.device, title: str | None) -> Iterator[Tensor]:
    chunks = torch.arange(row_count).split(CHUNK_SIZES[device.type])
    if title is None:
        yield from chunks
        return
    with show_progress(title, row_count) as advance:
        for indices in chunks:
            yield indices
            advance(len(indices))


def _count_row_elements(load_rows: RowLoader) -> int:
    return load_rows(torch.zeros(1, dtype=torch.int64)).numel()


def _get_uncropped_size(backbone: Backbone) -> int:
    return int(backbone.size / CROP_FRACTION)
