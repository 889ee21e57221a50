"""The check `reasoning_tags`: reasoning and tool tags keep their tokens, and reach the client."""

from ...formats.report import Check, Example
from .scene import ChatScene, status_of

NAME = "reasoning_tags"


def check_reasoning_tags(scene: ChatScene) -> Check | None:
    tags, behaviour = scene.roles.tags, scene.roles.behaviour
    if not tags:
        return None
    faults = [fault for tag in tags if (fault := _fault(scene, tag))]
    opens = " The template opens the reasoning block." if behaviour.turn.opens_reasoning else ""
    block = behaviour.reasoning
    return Check(
        name=NAME,
        status=status_of(faults, ()),
        summary=(faults[0].cause if faults else f"These keep their tokens and are printed: {' '.join(tags)}.")
        + opens,
        figures={
            "tags": [*tags],
            "reasoning": [block.opening, block.closing] if block else None,
            "template_opens_reasoning": behaviour.turn.opens_reasoning,
        },
        examples=tuple(faults),
        effect="chat" if faults else None,
        repairable=bool(faults),
    )


def _fault(scene: ChatScene, tag: str) -> Example | None:
    [expected], [actual] = (side.encode_continuation([tag]) for side in (scene.source, scene.file.tokenizer))
    if actual != expected:
        return scene.example(
            expected, actual, f"{tag} is split otherwise than in the source: check its type."
        )
    if tag.strip() not in scene.file.runtime.detokenize([actual], special=False)[0]:
        return scene.example(expected, actual, f"{tag} vanishes from the output, since it is typed CONTROL.")
    return None
