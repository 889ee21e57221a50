"""The Python API of ggufpress. Every other module is internal, and may change in any release."""

from ..core.errors import AccessError, GgufpressError, SourceError, UsageError
from ..core.events import Event, listening
from ..formats.outcomes import Audit, Publication, Repair
from ..formats.report import Check, GateError, Report
from ..formats.usage import Counts
from .auditing import audit
from .building import build
from .counting import count
from .publishing import publish
from .repairing import repair
from .validating import validate

__all__ = [
    "AccessError",
    "Audit",
    "Check",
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
    "count",
    "listening",
    "publish",
    "repair",
    "validate",
]
