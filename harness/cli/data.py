"""`harness data`: downloading, verifying and packing published data sets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from harness.utils.errors import InputError
from harness.utils.files import expand_user, get_data_directory
from harness.utils.logging import logger
lazy from harness.runner.dataset_management import DatasetVariant, list_local_datasets

app = Typer(help="Download, verify and pack data sets.", no_args_is_help=True, rich_markup_mode=None)

_HELP = "See `harness list datasets`. A name may end in a pixel variant, as in cifar10@jpeg75."
Names = Annotated[list[str], Argument(metavar="NAME...", help=_HELP)]


@app.command("download")
def download_datasets(names: Names) -> None:
    """Fetch missing data sets into HARNESS_DATA, and verify them."""
    for variant in [DatasetVariant.parse(name) for name in names]:
        print(variant.verify(), flush=True)


@app.command("verify")
def verify_datasets(names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help=_HELP)] = None) -> None:
    """Check copies against their benchmarks' pinned fingerprints. Default: every local copy. Downloads nothing."""
    failed_names = []
    for variant in [DatasetVariant.parse(name) for name in names] if names else list_local_datasets():
        try:
            if not variant.is_available():
                raise InputError(f"It is not in {get_data_directory()}. Run: harness data download {variant}")
            print(variant.verify(), flush=True)
        except InputError as error:
            logger.error(f"{variant}: {error}")
            failed_names.append(str(variant))
    if failed_names:
        raise InputError(f"Not verified: {', '.join(failed_names)}.")


@app.command("pack")
def pack_datasets(
    names: Names,
    out: Annotated[Path, Option(metavar="DIR", file_okay=False, help="Where the packs go.")] = Path(),
) -> None:
    """Write each data set as one file. On a machine without a network, put that file in HARNESS_DATA."""
    for variant in [DatasetVariant.parse(name) for name in names]:
        logger.info(variant.verify())
        path = variant.write_pack(expand_user(out))
        logger.info(f"Wrote {path.stat().st_size / 1e6:.1f} MB. Put it in the other machine's HARNESS_DATA.")
        print(path, flush=True)
