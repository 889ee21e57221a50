"""Whether a repository's code may run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import tomlkit

from ..core.errors import UntrustedCodeError
from ..core.source import SourceFiles


@dataclass(frozen=True)
class Trust:
    """`everything` is --trust-remote-code. `pinned` maps file names to the SHA-256 that a recipe trusts."""

    everything: bool = False
    pinned: Mapping[str, str] = field(default_factory=dict)

    def require(self, files: SourceFiles, names: Iterable[str], purpose: str) -> None:
        """Refuse unless each of these files is trusted as it now is."""
        if self.everything:
            return
        digests = {name: files.digest(name) for name in names}
        untrusted = [name for name, digest in digests.items() if self.pinned.get(name, "").lower() != digest]
        if not untrusted:
            return
        states = [
            f"{n} {'has changed since it was' if n in self.pinned else 'is not'} trusted" for n in untrusted
        ]
        lines = tomlkit.dumps({"trusted_code": digests}).strip()
        raise UntrustedCodeError(
            f"{files.label} needs its own code for {purpose}, and {', '.join(states)}. None of it has run.",
            f"Read the code. Then pass --trust-remote-code, or put these lines in the recipe:\n\n{lines}",
        )
