"""What Ollama needs beside a GGUF file: a Modelfile, or on the Hub three files with the same settings."""

import json
from collections.abc import Mapping

from .report import Record

MODELFILE = "Modelfile"
OLLAMA_FILES = (MODELFILE, "template", "system", "params")


class OllamaSettings(Record):
    """`template` is in Go. Only version 0.1 wrote `partial`."""

    template: str | None = None
    partial: bool = False
    system: str | None = None
    stop: tuple[str, ...] = ()
    sampling: Mapping[str, int | float] = {}

    def modelfile(self, *ggufs: str) -> str:
        """For a model's file, and its projector's if it has one."""
        lines = [f"FROM ./{gguf}" for gguf in ggufs]
        lines += [
            f'{name} """{text}"""'
            for name, text in (("TEMPLATE", self.template), ("SYSTEM", self.system))
            if text
        ]
        lines += [f'PARAMETER stop "{text}"' for text in self.stop]
        lines += [f"PARAMETER {name} {value}" for name, value in self.sampling.items()]
        return "\n".join(lines) + "\n"

    def hub_files(self) -> dict[str, str]:
        params = {**({"stop": self.stop} if self.stop else {}), **self.sampling}
        files = {
            "template": self.template,
            "system": self.system,
            "params": json.dumps(params, indent=1) + "\n" if params else None,
        }
        return {name: text for name, text in files.items() if text}


def can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what is not printable."""
    return '""' not in f'"{text}"' and text.replace("\n", "").replace("\t", "").isprintable()
