"""The systems that ggufpress runs on."""

import sys

from .errors import UsageError


def require_posix() -> None:
    """Child processes rely on process groups, inherited pipes and timers that Windows lacks."""
    if sys.platform == "win32":
        raise UsageError(
            "ggufpress does not run on Windows itself: install WSL (`wsl --install`) and run it there."
        )
