"""A draft changes no answer, and guesses the model's tokens better than chance.

llama-server answers some questions alone, and then again with the draft. Chance is the share of the commonest
token in the answers that it gave alone, which a draft would reach that knew nothing else.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.events import step
from ...formats.file_names import DRAFT_KINDS, draft_kind
from ...formats.output import Output
from ...formats.report import Check, not_run
from ...runtime.server import MODEL_SECONDS, Refusal, ServerFailed, find_server, running_server
from ...text.chat.render import Chat, Renderer
from ..definition import CheckDefinition
from ..serving import context_of, largest_runnable
from ..subject import Built, Resources, Results, Source

NAME = "draft"
QUESTIONS = (
    "Explain why the seasons change.",
    "Write a Python function that counts the words in a file.",
    "Give me a recipe for a simple vegetable soup.",
    "Write a short letter that thanks a neighbour for watering my plants.",
)
ANSWER_TOKENS, CONTEXT, ALTERNATIVES = 64, 1024, 8
# The defaults differ between builds, and a poor draft would hide behind a least probability.
DRAFTING = "--spec-draft-n-max 3 --spec-draft-p-min 0"
# Tokens that are checked together are rounded otherwise than one at a time, so a tie can fall either way.
NEAR_TIE = 0.25
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    # For each token, the log-probabilities of the likeliest ones.
    choices: list[dict[int, float]]
    drafted: int
    accepted: int


def draft(source: Source, built: Built, resources: Resources, results: Results) -> list[Check]:
    path = built.draft
    assert path
    files = (path.name,)
    model = largest_runnable(built.outputs, resources.memory - path.stat().st_size, results, NAME)
    if isinstance(model, Check):
        return [model.model_copy(update={"files": files})]
    options = f"--spec-type {DRAFT_KINDS[draft_kind(path.name) or '']} {DRAFTING}"
    prompts = _prompts(source)
    with step(f"Serving {model.quant} alone, and with {path.name}"):
        try:
            alone = _answers(model, prompts, resources.threads)
        except ServerFailed as failure:
            return [not_run(NAME, f"llama-server does not run the model, even alone: {failure.cause}", files)]
        try:
            paired = _answers(
                model, prompts, resources.threads, "-md", str(path.absolute()), *options.split()
            )
        except ServerFailed as failure:
            return [_failed(path, f"llama-server does not run it beside {model.quant}: {failure.cause}")]
    verdict = judge(path, alone, paired)
    return [
        verdict.model_copy(update={"figures": {**verdict.figures, "quant": model.quant, "options": options}})
    ]


def _prompts(source: Source) -> list[list[int]]:
    tokenizer = source.tokenizer
    if not tokenizer.templates:
        return [source.encode(f"Question: {question}\nAnswer:") for question in QUESTIONS]
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        texts = [renderer.text(Chat([{"role": "user", "content": question}])) for question in QUESTIONS]
    return tokenizer.encode([text or question for text, question in zip(texts, QUESTIONS, strict=True)])


def _answers(model: Output, prompts: Sequence[list[int]], threads: int, *options: str) -> list[Answer]:
    program = find_server()
    assert program
    machine = ("--ctx-size", str(context_of(model, CONTEXT)), "--threads", str(threads))
    greedy = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": False, "return_tokens": True}
    settings = {**greedy, "n_predict": ANSWER_TOKENS, "n_probs": 0 if options else ALTERNATIVES}
    with running_server(program, model.paths[0], *machine, *options) as server:
        return [
            _answer(server.request("/completion", {"prompt": ids, **settings}, MODEL_SECONDS))
            for ids in prompts
        ]


def _answer(reply: Any) -> Answer:
    if isinstance(reply, Refusal):
        raise ServerFailed(reply.last_line, started=True)
    steps = reply.get("completion_probabilities", ())
    return Answer(
        reply["tokens"],
        [{choice["id"]: choice["logprob"] for choice in each["top_logprobs"]} for each in steps],
        reply["timings"].get("draft_n", 0),
        reply["timings"].get("draft_n_accepted", 0),
    )


def judge(path: Path, alone: Sequence[Answer], paired: Sequence[Answer]) -> Check:
    for question, one, other in zip(QUESTIONS, alone, paired, strict=False):
        if not _agrees(one, other):
            return _failed(path, f'With the draft, the model gives another answer to "{question}"')
    drafted, accepted = sum(each.drafted for each in paired), sum(each.accepted for each in paired)
    if not drafted:
        return _failed(path, "llama-server drafted no token with it. Its vocabulary may not be the model's.")
    tokens = Counter(token for answer in alone for token in answer.ids)
    chance, rate = max(tokens.values()) / tokens.total(), accepted / drafted
    figures = {"drafted": drafted, "accepted": accepted, "chance": round(chance, 4)}
    summary = (
        f"llama-server accepted {rate:.0%} of {drafted:,} drafted tokens, where chance gives {chance:.0%}."
    )
    if rate <= chance + STANDARD_ERRORS * math.sqrt(chance * (1 - chance) / drafted):
        failure = _failed(path, f"{summary} So it is no use as a draft of this model.")
        return failure.model_copy(update={"figures": figures})
    same = sum(one.ids == other.ids for one, other in zip(alone, paired, strict=True))
    summary += f" {same} of {len(alone)} answers are those that the model gives alone"
    summary += "." if same == len(alone) else ", and the others part from them at a near tie."
    return Check(name=NAME, status="passed", summary=summary, files=(path.name,), figures=figures)


def _agrees(alone: Answer, paired: Answer) -> bool:
    """Up to a near tie, after which nothing can be compared."""
    for place, (expected, found) in enumerate(zip(alone.ids, paired.ids, strict=False)):
        if expected != found:
            # The server gives no probabilities for a token that holds only a part of a character.
            tied = (each for each in alone.choices[: place + 1][::-1] if expected in each and found in each)
            choices = next(tied, None) if len(alone.choices) < len(alone.ids) else alone.choices[place]
            return bool(choices and choices[expected] - choices.get(found, -math.inf) <= NEAR_TIE)
    return len(alone.ids) == len(paired.ids)


def _failed(path: Path, summary: str) -> Check:
    return Check(name=NAME, status="failed", summary=summary, files=(path.name,), effect="weights")


CHECK = CheckDefinition(
    name=NAME,
    stage="draft",
    order=1,
    revision=1,
    run=lambda subject, _: draft(subject.source, subject.built, subject.resources, subject.results),
    applies=lambda subject: subject.built.draft,
    needs=("llama-server",),
    in_each_runtime=False,
    needed_to_publish=True,
    leave_out="--leave-out drafts",
)
