"""The one block of a README that ggufpress owns. Everything around it is kept byte for byte."""

import re

BEGIN, END = "<!-- ggufpress:begin -->", "<!-- ggufpress:end -->"
# From the last opening mark before a closing one, so that a stray mark cannot swallow someone's text.
BLOCK = re.compile(f"^{BEGIN}\r?$(?:(?!^{BEGIN}).)*?^{END}".encode(), re.DOTALL | re.MULTILINE)


def with_block(readme: bytes, body: str) -> bytes:
    """Replace the block, or add it at the end."""
    body = body.replace("<!-- ggufpress:", "&lt;!-- ggufpress:")
    block = f"{BEGIN}\n{body.strip()}\n{END}".encode()
    found = BLOCK.search(readme)
    if found:
        return readme[: found.start()] + block + readme[found.end() :]
    gap = b"" if not readme else b"\n" if readme.endswith(b"\n") else b"\n\n"
    return readme + gap + block + b"\n"


def block_of(readme: bytes) -> str:
    found = BLOCK.search(readme)
    if found:
        return found[0].decode(errors="replace").removeprefix(BEGIN).removesuffix(END).strip()
    return ""
