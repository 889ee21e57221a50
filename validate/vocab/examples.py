"""What a report shows of a difference: the shortest text, both sides' tokens and the likely cause."""

from collections.abc import Callable, Iterable, Sequence

from ...formats import vocab as keys
from ...formats.report import Example, Limit
from ...runtime.vocab import Case
from ...text.engines.fast import normalizer_of
from ...text.spelling import BYTE_TOKEN
from ..limits.catalogue import CATALOGUE
from ..limits.definition import RuntimeLimit
from .judge import Judge, Verdicts

Explain = Callable[[Sequence[Case]], Verdicts]
Show = Callable[[Judge, Case], Example]

EXAMPLES_SHOWN = 3
EXAMPLES_TRIED = 8
CUTS_A_ROUND = 64
LONGEST_SHOWN = 400


def shrink(case: Case, holds: Callable[[Sequence[Case]], Iterable[Case]]) -> Case:
    """Cut ever smaller pieces out of the text, for as long as `holds` returns one of the results."""
    size = len(case.text)
    while size and len(case.text) <= size * CUTS_A_ROUND:
        text = case.text
        cuts = [case._replace(text=text[:at] + text[at + size :]) for at in range(0, len(text), size)]
        case = next(iter(holds(cuts)), case)
        size = min(size, len(case.text)) if case.text != text else size // 2
    return case


def fault_examples(judge: Judge, faults: Iterable[Case], explain: Explain, show: Show) -> tuple[Example, ...]:
    """The first few different examples that the faults shrink to, taken in their order."""
    examples: dict[str, Example] = {}
    for case, _ in zip(faults, range(EXAMPLES_TRIED), strict=False):
        # A fault that a limit would explain, but for the rules against abuse, shrinks under that limit.
        example = show(judge, _shrunk(judge, case, explain((case,)).get(case, ()), explain))
        examples.setdefault(example.text, example)
        if len(examples) == EXAMPLES_SHOWN:
            break
    return tuple(examples.values())


def limits_met(judge: Judge, verdicts: Verdicts, explain: Explain, show: Show) -> tuple[Limit, ...]:
    met = []
    for limit in CATALOGUE:
        cases = [case for case, found in verdicts.items() if limit in found]
        if cases:
            case = min(
                cases,
                key=lambda case: (
                    len(verdicts[case]),
                    not case.text.isprintable(),
                    len(case.text),
                    case.add_special,
                ),
            )
            example = show(judge, _shrunk(judge, case, verdicts[case], explain)).model_copy(
                update={"cause": ""}
            )
            count = len({case.text for case in cases})
            met.append(limit.as_met(judge.pair, count, example))
    return tuple(met)


def ids_example(judge: Judge, case: Case) -> Example:
    expected = judge.reference.ids([case])[0]
    actual = judge.ids([case])[0]
    tokens = judge.pair.definition.tokens
    return Example(
        text=case.text[:LONGEST_SHOWN],
        cause=_cause(judge, case)
        if actual is not None
        else f"llama.cpp crashes on this text of {len(case.text):,} characters.",
        source_ids=tuple(expected[:LONGEST_SHOWN]),
        runtime_ids=tuple((actual or [])[:LONGEST_SHOWN]),
        source_pieces=tuple(tokens[token] for token in expected[:LONGEST_SHOWN]),
        runtime_pieces=tuple(map(judge.pair.spelling, (actual or [])[:LONGEST_SHOWN])),
    )


def decoding_example(judge: Judge, case: Case) -> Example:
    ids = judge.ids([case])[0] or []
    decoded = judge.runtime.detokenize([ids])[0]
    wanted = judge.reference.tokenizer.decode([ids])[0]
    if decoded == wanted:
        cause = "The decoded text does not encode to the same ids again."
    else:
        spaces = decoded.replace(" ", "") == wanted.replace(" ", "")
        suspect = "clean_spaces and add_space_prefix" if spaces else "the tokens' types"
        decoded, wanted = decoded[:LONGEST_SHOWN], wanted[:LONGEST_SHOWN]
        cause = f"llama.cpp decodes it as {decoded!r}, the source as {wanted!r}: check {suspect}."
    return ids_example(judge, case).model_copy(update={"cause": cause})


def _shrunk(judge: Judge, case: Case, found: tuple[RuntimeLimit, ...], explain: Explain) -> Case:
    if judge.ids([case])[0] is None:
        return case  # Each further crash would cost a new process.
    return shrink(case, lambda cuts: (cut for cut, same in explain(cuts).items() if same == found))


def _cause(judge: Judge, case: Case) -> str:
    definition = judge.pair.definition
    actual = judge.ids([case])[0] or []
    expected = judge.reference.ids([case])[0]
    if case.add_special and not judge.explain([case._replace(add_special=False)]):
        return "The tokens around the text differ: check add_bos_token, add_eos_token and their ids."
    for token in definition.added:
        if token.id != definition.unknown_id and token.text in case.text:
            if (token.id in expected) != (token.id in actual):
                mode = "on" if case.parse_special else "off"
                return (
                    f"With parsing {mode}, only one side finds {token.text!r} ({token.id}): check its type."
                )
            if token.id in expected and case.text != token.text:
                return f"The text beside {token.text!r} differs: check lstrip, rstrip and the space prefix."
    if definition.unknown_id in expected and definition.unknown_id not in actual:
        return "The source gives its unknown token: check unknown_token_id."
    if definition.kind == "wordpiece":
        return "Check normalizer.lowercase, normalizer.strip_accents and the spelling of the tokens."
    if definition.kind == "unigram":
        if any(BYTE_TOKEN.fullmatch(definition.tokens[token]) for token in expected):
            return "The source falls back on byte tokens, which llama.cpp cannot do for Unigram."
        steps = {step["type"] for step in definition.normalizers} - {"Precompiled", "Replace", "Strip"}
        if steps and normalizer_of(definition)(case.text) != case.text:
            return f"The source normalizes this text, and llama.cpp lacks its {', '.join(sorted(steps))}."
    if definition.kind != "byte_bpe":
        return "Check add_space_prefix, the scores and the normalizer."
    if normalizer_of(definition)(case.text) != case.text:
        return "The source's normalizer changes this text, and llama.cpp has none for BPE."
    if definition.space_prefix != "never":
        return "The source puts a space before the text, which llama.cpp cannot do for byte-level BPE."
    pre = judge.pair.header.get(keys.PRE, "default")
    return f"The pre-tokenizer {pre} splits it otherwise than the source does, or a merge differs."
