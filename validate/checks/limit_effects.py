"""What it does to the model's output where, in ordinary use, llama.cpp gives it other ids than the source.

The file runs on both lists of ids, so nothing but the ids differs between the two runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import JsonValue

from ...convert.checkpoint.sentences import default_prompt
from ...core.child import ChildFailed
from ...core.events import step
from ...core.source import SourceFiles
from ...core.tokenizer import Ids
from ...formats.mapped import ModelKind, model_kind, predicts_tokens
from ...formats.output import Output
from ...formats.report import Check, Limit
from ...measure.metrics import cosines
from ...measure.texts import builtin_chats, builtin_questions
from ...runtime.model import Model, open_model
from ...runtime.vocab import Case
from ...text.chat.conversations import user
from ...text.chat.render import Chat, Renderer
from ...text.infill import infill_prompts
from ..chat.pair import ChatPair, load_pair
from ..definition import CheckDefinition
from ..effects import (
    ANSWER_TOKENS,
    MATERIAL_COSINE,
    MATERIAL_KL,
    MATERIAL_SCORE,
    answer_divergence,
    is_untrained,
)
from ..limits.catalogue import CATALOGUE
from ..limits.chat import INFILL_SPACE
from ..limits.jobs import DEFAULT_PROMPT
from ..mapping.inputs import QUERY
from ..serving import context_of, largest_runnable
from ..subject import Resources, Results, SharedWork, Source
from ..vocab.ordinary import ordinary_passages
from .infill import GAPS

NAME = "limit_effects"
INPUTS_RUN = 6
CONTEXT = 1024


@dataclass(frozen=True)
class Use:
    """Inputs of one kind, each as the source's ids and llama.cpp's. The `limits` explain the differences."""

    kind: str
    inputs: Sequence[tuple[Ids, Ids]]
    limits: Sequence[str]

    @property
    def differing(self) -> list[tuple[Ids, Ids]]:
        return [(expected, actual) for expected, actual in self.inputs if expected != actual]


def limit_effects(
    source: Source, outputs: Sequence[Output], resources: Resources, results: Results, work: SharedWork
) -> list[Check]:
    kind = model_kind(outputs[0].headers[0])
    try:
        uses = [
            use for use in _uses(work.get(load_pair), source, results, kind) if use.limits and use.differing
        ]
    except ChildFailed:  # `token_ids` has failed for it.
        return []
    if not uses:
        return []
    output = largest_runnable(outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output]
    try:
        effects = _measure(source, resources.threads, output, kind, uses)
    except ChildFailed as failure:
        return [Check(name=NAME, status="failed", summary=failure.cause, effect="text")]

    is_trained = not is_untrained(source.model, results)
    limits: dict[str, Limit] = {}
    for use in sorted(uses, key=lambda use: -effects[use.kind]):
        words, is_material = _judged(kind, effects[use.kind])
        for name in use.limits:
            limits.setdefault(
                name, _limit(source.files, work, name, f"In {use.kind}, {words}.", is_material and is_trained)
            )
    worst = max(effects, key=effects.__getitem__)
    summary = f"Other ids than the source's matter most in {worst}: {_judged(kind, effects[worst])[0]}."
    figures: dict[str, JsonValue] = {"quant": output.quant, "effects": dict(effects)}
    return [
        Check(name=NAME, status="limited", summary=summary, figures=figures, limits=tuple(limits.values()))
    ]


def _uses(pair: ChatPair, source: Source, results: Results, kind: ModelKind) -> Iterator[Use]:
    for name, texts in ordinary_passages(pair.source).items():
        cases = [Case(text, add_special=True) for text in texts]
        ids = zip(pair.source.encode(texts, add_special=True), pair.judge.ids(cases), strict=True)
        limits = [limit.name for found in pair.judge.explain(cases).values() for limit in found]
        yield Use(name, [(expected, actual) for expected, actual in ids if actual], limits)
    if kind == "causal":
        yield _chats(pair, results)
        yield _infill(pair)
    if kind == "embedding" and (prompt := default_prompt(source.files)):
        questions = [each["question"] for each in builtin_questions()]
        inputs = [(source.encode(prompt + text), source.encode(text)) for text in questions]
        yield Use(f'texts without "{prompt}" before them', inputs, [DEFAULT_PROMPT.name])


def _chats(pair: ChatPair, results: Results) -> Use:
    source = pair.source
    check = results.latest("chat")
    if not check or not check.limits:
        return Use("chats", (), ())
    messages = builtin_chats()
    questions = [message["content"] for message in messages if message["role"] == "user"]
    chats = [Chat(messages[:3]), *(Chat([user(question)]) for question in questions[: INPUTS_RUN - 1])]
    with Renderer(source.templates, source.special_tokens) as renderer:
        bare = [renderer.text(chat) for chat in chats]
    wanted = source.render_override([chat.arguments() for chat in chats]) if source.overrides_chat else bare
    inputs = [
        (source.encode([expected])[0], pair.file.encode_chats([text])[0])
        for expected, text in zip(wanted, bare, strict=True)
        if expected and text
    ]
    most = max(limit.count for limit in check.limits)
    # The others are met by single test chats, with their rare characters.
    return Use("chats", inputs, [limit.name for limit in check.limits if 2 * limit.count >= most])


def _infill(pair: ChatPair) -> Use:
    """llama-server's /infill tokenizes the suffix as a text of its own."""
    infill, inputs = pair.roles.infill, []
    if infill:
        for gap, expected in zip(GAPS, infill_prompts(pair.source, infill, GAPS), strict=True):
            prefix, suffix = pair.file.encode(gap, parse_special=False)
            inputs.append((expected, infill.prompt(pair.file.framing[0], prefix, suffix)))
    return Use("infill", inputs, [INFILL_SPACE.name])


def _measure(
    source: Source, threads: int, output: Output, kind: ModelKind, uses: Sequence[Use]
) -> dict[str, float]:
    """For each kind, the mean over all of its inputs. Those with equal ids count as no difference."""
    context = context_of(output, CONTEXT)
    effects = {}
    query = source.encode(QUERY) if kind == "reranker" else []
    room = context - ANSWER_TOKENS - len(query)
    with (
        step("Measuring what llama.cpp's other ids do"),
        open_model(
            output.paths, threads=threads, exact=False, context=context, ranks=kind == "reranker"
        ) as model,
    ):
        for use in uses:
            distances = [
                _distance(model, kind, [*query, *expected[-room:]], [*query, *actual[-room:]])
                for expected, actual in use.differing[:INPUTS_RUN]
            ]
            effects[use.kind] = float(f"{fmean(distances) * len(use.differing) / len(use.inputs):.2g}")
    return effects


def _distance(model: Model, kind: ModelKind, expected: Ids, actual: Ids) -> float:
    if predicts_tokens(kind):
        return answer_divergence(model, expected, actual)
    right = model.pooled(expected)
    found = model.pooled(actual)
    return float(abs(right - found).max() if kind == "reranker" else 1 - cosines(right[None], found[None])[0])


def _judged(kind: ModelKind, effect: float) -> tuple[str, bool]:
    """In words, and whether it is material."""
    if predicts_tokens(kind):
        return f"the answer moves by a mean KL of {effect:.2g}", not effect <= MATERIAL_KL
    if kind == "reranker":
        return f"a score moves by {effect:.2g} on average", not effect <= MATERIAL_SCORE
    return (
        f"an embedding has a mean cosine of {1 - effect:.4f} to the right one",
        not 1 - effect >= MATERIAL_COSINE,
    )


def _limit(files: SourceFiles, work: SharedWork, name: str, effect: str, is_material: bool) -> Limit:
    if name == DEFAULT_PROMPT.name:
        effect = f'Write "{default_prompt(files)}" before each text. {effect}'
    [declared] = [limit for limit in CATALOGUE if limit.name == name]
    alternative = declared.alternative(work.get(load_pair).judge.pair) if declared.alternative else ""
    return declared.in_ordinary_use(effect, material=is_material).model_copy(
        update={"alternative": alternative}
    )


def _may_differ(files: SourceFiles, outputs: Sequence[Output], results: Results) -> bool:
    if not outputs or not results.latest("token_ids"):
        return False
    for name in ("token_ids", "chat", "infill"):
        check = results.latest(name)
        if check and check.limits:
            return True
    return bool(default_prompt(files))


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=0,
    revision=1,
    run=lambda subject, work: limit_effects(
        subject.source, subject.built.outputs, subject.resources, subject.results, work
    ),
    applies=lambda subject: _may_differ(subject.source.files, subject.built.outputs, subject.results),
    needed_to_publish=True,
    in_each_runtime=False,
)
