"""The contact sheet: one self-contained HTML file without scripts."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import partial

import jinja2

from harness.data.decode import map_in_threads
from harness.data.store import Store

THUMBNAIL_SIZE = 320


def render_contact_sheet(
    title: str,
    table_name: str,
    names: Sequence[str],
    image_store: Store,
    rows: Sequence[int],
    counts: Mapping[str, int],
) -> str:
    """`names` are the table's cells for the store's `rows`. `counts` has each existing class's number of labels."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    thumbnails = map_in_threads(partial(_encode_thumbnail, image_store), rows, 2)
    return environment.get_template("contact_sheet.html").render(
        title=title, table_name=table_name, images=list(zip(names, thumbnails, strict=True)), counts=counts
    )


def _encode_thumbnail(image_store: Store, row: int) -> str:
    image, buffer = image_store.load_image(row), io.BytesIO()
    is_small = max(image.size) <= THUMBNAIL_SIZE // 2
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    # The browser enlarges a small image, and would enlarge its compression artefacts too.
    image.save(buffer, "JPEG", quality=98 if is_small else 80, subsampling=0 if is_small else 2)
    return base64.b64encode(buffer.getvalue()).decode()
