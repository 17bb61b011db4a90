"""Find copies of one image that were resized, re-encoded or saved in another format.

Candidates are nearest neighbours by low DCT frequencies, as in pHash but without its rounding to bits. Each pair is
then verified pixel by pixel, since such a descriptor cannot tell similar objects on a uniform background apart.
"""

from functools import lru_cache, partial

import numpy as np
from PIL import Image
lazy from scipy.fft import dctn
lazy from scipy.ndimage import gaussian_filter
lazy from scipy.spatial import KDTree

from harness.data import decode
from harness.data.array_cache import load_arrays
from harness.data.store import Store
from harness.utils.logging import show_progress

# Raise the number when a change alters which pairs match.
CACHE_FILE_NAME = "near-duplicates-2.npz"
THUMBNAIL_SIZE = 16
MIN_COMPARISON_SIZE, MAX_COMPARISON_SIZE = 6, 96
BATCH_SIZE = 1024
FREQUENCY_COUNT = 4
NEIGHBOUR_COUNT = 8
MAX_DESCRIPTOR_DISTANCE = 0.15
# Tolerances in 8-bit levels, and as fractions of the contrast.
MAX_RMS_ERROR, MAX_RELATIVE_RMS_ERROR = 3.5, 0.12
MAX_PIXEL_ERROR, MAX_RELATIVE_PIXEL_ERROR = 7.0, 0.1
# Lossy codecs subsample chroma and quantize it coarsely.
CHROMA_WEIGHT = 0.3
# Multiplies the RMS and edge tolerances for images of different sizes.
RESIZED_TOLERANCE = 1.5
# For `_match_details`: the blur in pixels, and the peak error in 8-bit levels and over the 99th percentile.
DETAIL_BLUR_SIGMA = 0.7
MAX_DETAIL_ERROR, MAX_RELATIVE_DETAIL_ERROR = 20.0, 4.0
MAX_DETAIL_SIZE = 512


def load_near_duplicates(store: Store, title: str) -> np.ndarray:
    """int64 `[M, 2]`: pairs of rows that show one image but have different ids. Cached in the store's directory."""
    return load_arrays(store.directory / CACHE_FILE_NAME, lambda: {"pairs": _find_pairs(store, title)})["pairs"]


def _find_pairs(store: Store, title: str) -> np.ndarray:
    rows = np.unique(store.ids.view("V16").ravel(), return_index=True)[1]
    thumbnails = np.empty((len(rows), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    with show_progress(f"finding copies in {title}", len(rows)) as advance:
        for index, thumbnail in enumerate(decode.map_in_threads(partial(_load_thumbnail, store), rows.tolist())):
            thumbnails[index] = thumbnail
            advance(1)
    candidates = _find_candidates(thumbnails)
    # Thumbnails reject most pairs without decoding again, but would magnify the artefacts of a tiny image or a GIF.
    keep_mask = store.shapes[rows[candidates]].min((1, 2)) < 2 * THUMBNAIL_SIZE
    is_gif = np.array([path.lower().endswith(".gif") for path in store.paths])
    keep_mask |= is_gif[rows[candidates]].sum(1) == 1
    for start in range(0, len(candidates), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        first, second = thumbnails[candidates[batch].T]
        keep_mask[batch] |= _match_pixels(first, second, RESIZED_TOLERANCE)

    @lru_cache(maxsize=1024)
    def load_resized(row: int, size: int) -> np.ndarray:
        return _resize(store.load_image(row), size)[None]

    def verify_pair(pair: list[int]) -> bool:
        shapes = store.shapes[pair]
        is_resized = bool((shapes[0] != shapes[1]).any())
        size = _choose_comparison_size(int(shapes.min()), is_resized)
        tolerance = RESIZED_TOLERANCE if is_resized else 1
        first, second = (load_resized(row, size) for row in pair)
        is_match = bool(_match_pixels(first, second, tolerance)[0])
        if not is_match and is_gif[pair].sum() == 1:
            image, gif = map(store.load_image, sorted(pair, key=is_gif.__getitem__))
            quantized = _apply_palette(image.resize(gif.size), gif)
            is_match = bool(_match_pixels(_resize(quantized, size)[None], _resize(gif, size)[None], tolerance)[0])
        return is_match and (not is_resized or _match_details(*map(store.load_image, pair)))

    pairs = rows[candidates[keep_mask]]
    return pairs[np.fromiter(decode.map_in_threads(verify_pair, pairs.tolist()), bool)]


def _choose_comparison_size(min_dimension: int, is_resized: bool) -> int:
    """Reducing both images averages out the artefacts of the codec, and of the filter that resized one of them."""
    if is_resized:
        return int(np.clip(min_dimension // 3, MIN_COMPARISON_SIZE, MAX_COMPARISON_SIZE))
    return int(np.clip(min_dimension // 2, THUMBNAIL_SIZE, MAX_COMPARISON_SIZE))


def _load_thumbnail(store: Store, row: int) -> np.ndarray:
    """A large JPEG is decoded at a reduced scale, which is several times faster."""
    if store.shapes[row].prod() > decode.MAX_SMALL_IMAGE_PIXELS and store.paths[row]:
        with Image.open(store.directory / store.paths[row]) as image:
            if draft := image.draft(None, (4 * THUMBNAIL_SIZE, 4 * THUMBNAIL_SIZE)):
                resized = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, box=draft[1])
                return _resize(decode.normalize_image(resized), THUMBNAIL_SIZE)
    return _resize(store.load_image(row), THUMBNAIL_SIZE)


def _resize(image: Image.Image, size: int) -> np.ndarray:
    """uint8 YCbCr `[size, size, 3]` of the whole image."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR).convert("YCbCr"))


def _find_candidates(thumbnails: np.ndarray) -> np.ndarray:
    """Index pairs `[M, 2]`. At most `NEIGHBOUR_COUNT` for each image, so that similar images cost linear time."""
    luma = thumbnails[..., 0].astype(np.float32)
    coefficients = dctn(luma, axes=(1, 2), norm="ortho")[:, :FREQUENCY_COUNT, :FREQUENCY_COUNT]
    coefficients = coefficients.reshape(len(luma), -1)[:, 1:]
    norms = np.linalg.norm(coefficients, axis=1, keepdims=True)
    descriptors = np.c_[coefficients / (norms + THUMBNAIL_SIZE), thumbnails.mean((1, 2)) / 64]
    neighbours = KDTree(descriptors).query(
        descriptors, NEIGHBOUR_COUNT + 1, eps=1, distance_upper_bound=MAX_DESCRIPTOR_DISTANCE
    )[1]
    indices, ranks = np.nonzero((neighbours < len(luma)) & (neighbours != np.arange(len(luma))[:, None]))
    return np.unique(np.sort(np.c_[indices, neighbours[indices, ranks]], axis=1), axis=0)


def _apply_palette(image: Image.Image, gif: Image.Image) -> Image.Image:
    """`image` in the at most 256 colors of `gif`, whose palette may be far off for rare colors."""
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.unique(np.asarray(gif).reshape(-1, 3), axis=0)[:256].tobytes())
    return image.quantize(palette=palette, dither=Image.Dither.NONE).convert("RGB")


def _match_details(first: Image.Image, second: Image.Image) -> bool:
    """False if, at the smaller image's resolution, one spot differs far more than the rest, as a printed digit does."""
    smaller, larger = sorted((first.convert("L"), second.convert("L")), key=lambda image: image.width * image.height)
    smaller.thumbnail((MAX_DETAIL_SIZE, MAX_DETAIL_SIZE), reducing_gap=None)

    def compute_errors(resized: Image.Image) -> np.ndarray:
        return np.abs(gaussian_filter(np.asarray(resized, np.float32) - np.asarray(smaller), DETAIL_BLUR_SIGMA))

    errors = compute_errors(larger.resize(smaller.size))
    if errors.max() <= max(MAX_DETAIL_ERROR, MAX_RELATIVE_DETAIL_ERROR * np.percentile(errors, 99)):
        return True
    # A copy that was resized without antialiasing, as by OpenCV, has isolated errors too.
    aliased_images = (
        larger.resize(smaller.size, Image.Resampling.NEAREST),
        larger.transform(smaller.size, Image.Transform.EXTENT, (0, 0, *larger.size), Image.Resampling.BILINEAR),
    )
    return any(compute_errors(image).max() <= MAX_DETAIL_ERROR for image in aliased_images)


def _match_pixels(first: np.ndarray, second: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each pair of YCbCr images `[M, S, S, 3]` differs, overall and at every pixel, only as copies do."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    errors = np.abs(first - second) * np.array([1, CHROMA_WEIGHT, CHROMA_WEIGHT], np.float32)
    luma = (first[..., 0] + second[..., 0]) / 2
    # Zero for images without contrast, which therefore never match.
    rms_limit = np.minimum(MAX_RMS_ERROR, MAX_RELATIVE_RMS_ERROR * luma.std((1, 2)))
    is_close = np.sqrt(np.square(errors).mean((1, 2)).max(1)) < tolerance * rms_limit
    # Resampling moves edges by a fraction of a pixel.
    pixel_limits = MAX_PIXEL_ERROR + tolerance * MAX_RELATIVE_PIXEL_ERROR * np.hypot(*np.gradient(luma, axis=(1, 2)))
    return is_close & (errors <= pixel_limits[..., None]).all((1, 2, 3))
