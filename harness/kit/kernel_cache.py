"""The directory in which `torch.compile` keeps kernels between runs.

It holds shared libraries and pickles, which torch executes, so no other user may be able to write or replace it.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
lazy from torch._inductor.runtime import cache_dir_utils

from harness.utils.files import DISTRIBUTION_NAME, get_cache_directory, hash_json

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def configure_kernel_cache() -> None:
    """Move Inductor's cache out of the system's temporary directory, unless the user has set `CACHE_VARIABLE`."""
    # torch itself sets the variable to its default when Dynamo is imported.
    default_directory = os.path.abspath(cache_dir_utils.default_cache_dir())
    if os.environ.get(CACHE_VARIABLE, default_directory) != default_directory:
        return
    # Kernels are built with -march=native, and machines with different processors may share a file system.
    name = f"kernels-{hash_json(dict(torch.cpu.get_capabilities()))[:12]}"
    cache_root, user_root = get_cache_directory().resolve(), platformdirs.user_cache_path(DISTRIBUTION_NAME)
    # Another user who can write to any parent could rename the directory, and put their own in its place.
    for root, parents in (cache_root, [cache_root, *cache_root.parents]), (user_root, []):
        with suppress(OSError):
            if all(_is_protected(parent, allow_sticky=True) for parent in parents if parent.exists()):
                (directory := root / name).mkdir(0o700, parents=True, exist_ok=True)
                if _is_protected(directory) and os.access(directory, os.W_OK):
                    os.environ[CACHE_VARIABLE] = str(directory)
                    return


def _is_protected(directory: Path, *, allow_sticky: bool = False) -> bool:
    """Whether only this user and root can write to `directory`, or with `allow_sticky` rename this user's entries."""
    if os.name != "posix":
        return True
    status = directory.lstat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not (allow_sticky and status.st_mode & stat.S_ISVTX)
    return not is_shared and status.st_uid in (0, os.getuid())
