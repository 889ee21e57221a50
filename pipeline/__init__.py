"""The Python API of ggufpress. Every other module is internal, and may change in any release."""

from ..core.system import require_posix

require_posix()  # Before the imports that would fail there.

from ..core.errors import AccessError, GgufpressError, SourceError, UsageError
from ..core.events import Event, listening
from ..formats.comparison import Comparison
from ..formats.outcomes import Audit, Publication, Repair
from ..formats.report import Check, GateError, Report
from ..formats.usage import Counts
from .commands.audit import audit
from .commands.build import build
from .commands.compare import compare
from .commands.count import count
from .commands.publish import publish
from .commands.repair import repair
from .commands.validate import validate

__all__ = [
    "AccessError",
    "Audit",
    "Check",
    "Comparison",
    "Counts",
    "Event",
    "GateError",
    "GgufpressError",
    "Publication",
    "Repair",
    "Report",
    "SourceError",
    "UsageError",
    "audit",
    "build",
    "compare",
    "count",
    "listening",
    "publish",
    "repair",
    "validate",
]
