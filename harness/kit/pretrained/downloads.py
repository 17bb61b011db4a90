"""Download a backbone's files from Hugging Face."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

lazy import huggingface_hub

from harness.utils.errors import report_download_failure
from harness.utils.logging import logger


def download_file(repository: str, filenames: Sequence[str], *, title: str, hint: str) -> Path:
    """The path of the first of `filenames` that `repository` has. A file in Hugging Face's cache needs no request.

    `title` names the file in messages, and `hint` says what to do if the download fails.
    """
    for filename in filenames:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached).absolute()
    logger.info(f"Fetching {title} from https://huggingface.co/{repository}")
    with report_download_failure(title, hint):
        for filename in filenames[:-1]:
            with suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(repository, filename)).absolute()
        return Path(huggingface_hub.hf_hub_download(repository, filenames[-1])).absolute()


def download_weights(repository: str, filenames: Sequence[str], name: str) -> Path:
    """`download_file` for the weights of the model `name`, which also accepts `name:FILE`."""
    hint = f"Get the weights from https://huggingface.co/{repository}, and pass --set backbone={name}:/path/to/the/file"
    return download_file(repository, filenames, title=f"the weights of {name}", hint=hint)
