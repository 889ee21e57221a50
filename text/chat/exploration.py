"""Comparing two templates on conversations that are generated to take all of their branches.

For use in the sandbox's process. A conversation that takes a new branch is kept, and varied further.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .branches import TracedTemplate
from .sandbox import Refusal, attempt
from .variations import Conversation, Variator

# The search ends after so many conversations without a new branch, or in all.
PATIENCE, PATIENCE_WITHOUT_TEXT, MAX_CONVERSATIONS = 3000, 300, 20_000
SAMPLES = 5
REFUSED = {"reason": "it raises an error", "refused": True}

# A template's text, and the special tokens that it sees.
Side = tuple[str, Mapping[str, str]]


def explore(
    source: Side, file: Side, starts: Sequence[Mapping[str, Any]], added_bos: str, seed: int
) -> dict[str, Any]:
    """The fields of an `Exploration`. It ends at the first conversation that the two treat differently.

    llama.cpp starts a chat with one `added_bos`, whether the template writes it or not.
    """
    templates = [TracedTemplate(text) for text, _ in (source, file)]
    variator = _variator(templates, {*source[1], *file[1]}, seed)
    kept: list[Conversation] = []
    samples: list[str] = []
    difference = None
    count = rendered = last_progress = 0
    while not difference and count < MAX_CONVERSATIONS:
        if count - last_progress > (PATIENCE if rendered else PATIENCE_WITHOUT_TEXT):
            break
        chat = (
            Conversation(starts[count])
            if count < len(starts)
            else variator.vary(variator.random.choice(kept))
        )
        taken = sum(len(template.taken) for template in templates)
        ours, theirs = (
            attempt(_render, template, {**side[1], **chat.variables})
            for template, side in zip(templates, (source, file), strict=True)
        )
        count += 1
        progress = sum(len(template.taken) for template in templates) > taken
        if progress or count <= len(starts):
            kept.append(chat)
            last_progress = count if progress else last_progress
        if ours and isinstance(ours, str):
            rendered += 1
            samples += [ours] * (len(samples) < SAMPLES)
        if _differ(ours, theirs, added_bos):
            difference = {"conversation": str(chat), "source": _text(ours), "file": _text(theirs)}
        elif isinstance(ours, dict) and ours.get("exceeded_limit"):
            break
    return {
        "rendered": rendered,
        "branches": sum(2 * len(template.lines) for template in templates),
        "untaken_lines": [template.untaken_lines for template in templates],
        "samples": samples,
        "difference": difference,
    }


def _differ(source: Any, file: Any, added_bos: str) -> bool:
    if isinstance(source, str) and isinstance(file, str):
        return source.removeprefix(added_bos) != file.removeprefix(added_bos)
    # Where the source merely trips over a conversation, the file may do better.
    return isinstance(source, str) or (source == REFUSED and isinstance(file, str))


def _variator(templates: Sequence[TracedTemplate], special_tokens: set[str], seed: int) -> Variator:
    values: dict[str, list[Any]] = {}
    for template in templates:
        for name, constants in template.values.items():
            values[name] = [*values.get(name, ()), *constants]
    variables = {name for template in templates for name in template.variables} - special_tokens
    words = {word for template in templates for word in template.words}
    return Variator(sorted(variables), sorted(words), values, seed)


def _render(template: TracedTemplate, variables: Mapping[str, Any]) -> Any:
    try:
        return template.render(variables)
    except Refusal:
        return REFUSED


def _text(result: Any) -> str | None:
    return result if isinstance(result, str) else None
