"""Where compiled kernels are kept. Finding that out does not import numba."""

import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ....core.cache import cache_folder
from ....core.digests import digest_of, hash_file


def kernel_root() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder("kernels"))


@cache
def source_digest() -> str:
    """numba notices a change only in a function's own file, so what is kept depends on all of these."""
    return digest_of(
        [hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))], version("numba")
    )
