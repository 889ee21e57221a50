"""Hub repositories as people write them."""

import re
from urllib.parse import unquote

_PART = r"\w(?:[\w.-]*\w)?"
_PREFIX = re.compile(r"(?:hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)", re.IGNORECASE)
_REVISION_IN_URL = ("tree", "blob", "resolve", "commit")


def is_hub_name(text: str) -> bool:
    """Whether it can be an owner's name, or a repository's without the owner."""
    return bool(re.fullmatch(_PART, text, re.ASCII)) and len(text) <= 96 and not re.search(r"--|\.\.", text)


def is_hub_id(text: str) -> bool:
    owner, _, name = text.partition("/")
    return is_hub_name(owner) and is_hub_name(name)


def hub_address(text: str) -> tuple[str, str | None] | None:
    """`owner/repo` (or `owner`) and any revision, from `hf://…` or a browser's URL. Else None."""
    prefix = _PREFIX.match(text := text.strip())
    if not prefix:
        return None
    path, _, revision = re.split("[?#]", text[prefix.end() :])[0].strip("/").partition("@")
    parts = path.split("/")
    if len(parts) > 3 and parts[2] in _REVISION_IN_URL:
        parts, revision = parts[:2], parts[3]
    return "/".join(parts).removesuffix(".git"), unquote(revision) or None
