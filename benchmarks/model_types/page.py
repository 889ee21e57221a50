"""The results in the manual: a line for each result and cause, with the types that have it."""

import re
import textwrap
from collections import Counter

from ggufpress.hub.pages import markdown_text
from support.parts import ROOT

PAGE = ROOT / "docs" / "reference" / "coverage.md"
RESULTS = ("proved", "limited", "wrong", "does not run", "refused", "not tried")
# From a message to the cause that several types share.
CAUSES = {
    r"^No tiny model.*|^transformers does not run.*": "no tiny model could be made or run",
    r".*KeyError.*": "the converter wants a key that transformers does not save",
    r".*Can not map tensor.*": "the converter does not know a tensor",
    r".*ImportError.*": "the converter needs another package",
    r".*(convert_hf_to_gguf|script gave).*": "the converter fails",
    r"^llama.cpp could not load.*": "llama.cpp does not load the file",
    r"^In F32, the whole model gives (a mean KL|a cosine) of ([\d.e-]+).*": r"\1 of \2",
    r"\. (On \d+ tokens|This gives).*|\.$": "",
}


def cause_of(mapper, result, detail):
    if result == "proved":
        return "mapped by ggufpress" if mapper == "ggufpress" else "mapped by the converter"
    for pattern, cause in CAUSES.items():
        detail = re.sub(pattern, cause, detail)
    return markdown_text(detail[:170])


def read_results():
    """Each type's result and cause."""
    found = {}
    for section in PAGE.read_text().split("\n## ")[1:]:
        title, *items = section.split("\n- ")
        for item in items:
            names, _, cause = " ".join(item.split()).partition(": ")
            found |= dict.fromkeys(re.findall("`(.*?)`", names), (title.split(" (")[0].lower(), cause[:-1]))
    return found


def write_results(results):
    counts, lines = Counter(result for result, _ in results.values()), []
    for result in filter(counts.get, RESULTS):
        lines += ["", f"## {result.capitalize()} ({counts[result]})", ""]
        for cause in sorted({cause for each, cause in results.values() if each == result}):
            names = ", ".join(f"`{name}`" for name in sorted(results) if results[name] == (result, cause))
            lines += textwrap.wrap(
                f"- {names}: {cause}.", 118, subsequent_indent="  ", break_on_hyphens=False
            )
    PAGE.write_text(PAGE.read_text().partition("\n## ")[0] + "\n".join(lines) + "\n")
