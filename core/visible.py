"""Untrusted text, made safe to show."""


def visible(text: str, keep: str = "") -> str:
    """Control characters, odd spaces and unassigned code points become escapes, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str) -> str:
    """Bytes that were not UTF-8 become escapes, as JSON cannot hold them."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
