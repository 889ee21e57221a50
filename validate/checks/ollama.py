"""Ollama, with the release's Modelfile, writes the source's prompts, gives its ids and has its parameters.

A result whose figure `works` is false keeps the Modelfile, and Ollama's commands, out of the release.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from itertools import accumulate, takewhile
from typing import Any

from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Ids, Tokenizer
from ...formats.mapped import model_kind
from ...formats.output import Output
from ...formats.report import Check, Example, Limit, not_run, of_memory
from ...runtime.model import open_model
from ...runtime.ollama import NotCreated, Ollama, running_ollama
from ...runtime.server import Refusal
from ...text.chat.markup import shared_length
from ...text.chat.render import Renderer
from ...text.chat.roles import Roles
from ...text.samples import natural_texts
from ..definition import CheckDefinition
from ..effects import ANSWER_TOKENS, MATERIAL_KL, answer_divergence, is_untrained
from ..limits.jobs import OLLAMA_IDS
from ..ollama.replies import unparsed_replies
from ..ollama.requests import Offer, Request, requests
from ..ollama.settings import OllamaSetup, ollama_setup
from ..ollama.spellings import filled, with_marked_clock
from ..serving import context_of
from ..subject import Built, Resources, Results, SharedWork, Source

NAME = "ollama"
CONTEXT, SPARE_TOKENS = 4096, 16
SAMPLE_CHARACTERS = 200
PLAIN_CHATS = ("one question", "system prompt", "two turns", "four turns", "digits", "other scripts")
NO_TEMPLATE = "No Go template was found that gives the source's prompts, so there is no Modelfile."


def ollama(
    source: Source, built: Built, resources: Resources, results: Results, work: SharedWork
) -> list[Check]:
    output = min(generating(built.outputs), key=lambda output: (len(output.paths), output.size))
    if len(output.paths) > 1:
        return [not_run(NAME, "Ollama cannot take split files.")]
    if output.size > resources.memory:
        return [not_run(NAME, "No file fits in the memory allowed.", shortage=of_memory(output.size))]
    setup = ollama_setup(source)
    modelfile = built.modelfile
    if built.planned:
        modelfile = setup.settings.modelfile() if setup.settings else None
    if modelfile is None:
        return [
            unusable(NAME, NO_TEMPLATE) if built.planned else not_run(NAME, "No Modelfile lies beside it.")
        ]
    try:
        with step("Asking Ollama"):
            return [_judge(source, built, resources, results, work, output, setup, modelfile)]
    except NotCreated as failure:
        return [_failed(without_paths(failure), {})]
    except ChildFailed as failure:  # `loads` says whether the file is at fault.
        return [unusable(NAME, without_paths(failure))]


def generating(outputs: Sequence[Output]) -> list[Output]:
    return [each for each in outputs if not each.damage and model_kind(each.headers[0]) == "causal"]


def unusable(name: str, reason: str, files: tuple[str, ...] = ()) -> Check:
    """The release is not for Ollama, through no fault of its files."""
    return not_run(name, reason, files).model_copy(update={"figures": {"works": False}})


def without_paths(failure: ChildFailed) -> str:
    return re.sub(r"(?<!\S)/\S*/", "", failure.cause.partition("\n")[0]).rstrip(".") + "."


def _judge(
    source: Source,
    built: Built,
    resources: Resources,
    results: Results,
    work: SharedWork,
    output: Output,
    setup: OllamaSetup,
    modelfile: str,
) -> Check:
    context = context_of(output, CONTEXT)
    with running_ollama(
        output.paths, modelfile, resources.scratch, context=context, threads=resources.threads
    ) as running:
        name = f"Ollama {running.version}"
        refusal = running.ids("Hello")
        if isinstance(refusal, Refusal):
            return unusable(
                NAME, without_paths(ChildFailed(f"{name} does not run {output.quant}: {refusal.message}"))
            )
        prompts = list(_prompts(source, built, running, setup, context))
        differences = [_difference(running, request, text, setup) for request, text in prompts]
        wrong = list(filter(None, differences))
        faults = list(_wrong_parameters(source.roles, running, setup))
        samples = [text[:SAMPLE_CHARACTERS] for text in natural_texts().values()]
        ids = [
            _both_ids(source.tokenizer, running, text)
            for text in (*samples, *(text for _, text in prompts[:1]))
        ]
        has_renderer = running.has_renderer
    figures: dict[str, Any] = {
        "version": running.version,
        "conversations": len(prompts),
        "other_prompts": len(wrong),
    }
    if wrong and has_renderer:
        return unusable(
            NAME, f"{name} writes this model's prompts by itself, and {len(wrong)} are not the source's."
        )
    if wrong:
        summary = (
            f"{name} gives another prompt than the source for {len(wrong)} of {len(prompts)} conversations."
        )
        return _failed(summary, figures, wrong[:1])
    if built.planned and not has_renderer:
        faults += unparsed_replies(source, resources.scratch, work, output.headers[0].metadata, setup)
        figures |= {"tools": setup.offer.tools, "thinking": setup.offer.thinking}
    if faults:
        return _failed(f"In {name}: {' '.join(faults)}", figures)

    differing = [(expected, actual) for expected, actual in ids if expected != actual]
    figures |= {"works": True, "texts": len(ids), "other_ids": len(differing)}
    summary = f"{name} gives the source's "
    summary += f"prompt for {len(prompts)} conversations, its " if prompts else ""
    summary += f"parameters, and its ids for {len(ids) - len(differing)} of {len(ids)} texts."
    if not differing:
        return Check(name=NAME, status="passed", summary=summary, figures=figures)
    kl = _summed_divergence(resources.threads, output, differing) / len(ids)
    effect = f"Its answers move by a mean KL of {kl:.2g}."
    if not kl <= MATERIAL_KL and not is_untrained(source.model, results):
        return unusable(NAME, f"{OLLAMA_IDS.description} {effect} So there is no Modelfile.")
    limit = Limit(name=OLLAMA_IDS.name, description=f"{OLLAMA_IDS.description} {effect}")
    return Check(name=NAME, status="limited", summary=summary, figures=figures, limits=(limit,))


def _prompts(
    source: Source, built: Built, running: Ollama, setup: OllamaSetup, context: int
) -> Iterator[tuple[Request, str]]:
    """The source's, as of today, for the requests that it accepts and that Ollama need not cut short."""
    tokenizer, behaviour = source.tokenizer, source.roles.behaviour
    if not tokenizer.templates:
        return
    # Somebody else's Modelfile is held to plain chats alone.
    asked = requests(behaviour, setup.offer if built.planned else Offer(thinking=running.can("thinking")))
    with Renderer(with_marked_clock(dict(tokenizer.templates)), tokenizer.special_tokens) as renderer:
        texts = renderer.render([behaviour.dialect.adapt(request.chat) for request in asked])
    for request, text in zip(asked, texts, strict=True):
        is_judged = built.planned or request.name in PLAIN_CHATS
        if is_judged and isinstance(text, str) and len(source.encode(text)) + SPARE_TOKENS <= context:
            yield request, filled(text, date.today()).removeprefix(setup.added_bos)


def _difference(running: Ollama, request: Request, text: str, setup: OllamaSetup) -> Example | None:
    prompt = running.prompt(request.body)
    if isinstance(prompt, Refusal):
        did = f"refuses it: {prompt.message}"
    elif prompt.removeprefix(setup.added_bos) != text:
        prompt = prompt.removeprefix(setup.added_bos)
        start = max(0, shared_length(prompt, text) - SAMPLE_CHARACTERS)
        text, did = text[start:], f"writes {prompt[start:]!r:.400}"
    else:
        return None
    return Example(text=text[:400], cause=f'That is the source\'s prompt for "{request.name}". Ollama {did}')


def _wrong_parameters(roles: Roles, running: Ollama, setup: OllamaSetup) -> Iterator[str]:
    values = dict(running.parameters)
    for name, wanted in setup.sampling.items():
        if name not in values:
            yield f"{name} is not set, and the source's is {wanted}."
        elif not math.isclose(float(values[name]), wanted, rel_tol=1e-5):
            yield f"{name} is {values[name]}, and the source's is {wanted}."
    texts = "\n".join([*natural_texts().values(), *roles.tags])
    for name, value in running.parameters:
        with suppress(ValueError):  # Go has a few escapes that JSON lacks.
            if name == "stop" and json.loads(value) in texts:
                yield f"It stops at {value}, which an ordinary answer may hold."


def _both_ids(tokenizer: Tokenizer, running: Ollama, text: str) -> tuple[Ids, Ids]:
    """The source's and Ollama's. Ollama's go on with its answer, which may join the text's last tokens."""
    [expected] = tokenizer.encode([text])
    found = running.ids(text)
    if isinstance(found, Refusal):
        raise ChildFailed(f"Ollama {running.version} refuses a text: {found.message}")
    # Both end at the last place, short of the text's end, where both have a border between tokens.
    ends = [_ends(tokenizer, ids) for ids in (expected[:-2], found)]
    end = max(ends[0].keys() & ends[1].keys())
    start = list(tokenizer.framing[0])
    return [*start, *expected[: ends[0][end]]], [*start, *found[: ends[1][end]]]


def _ends(tokenizer: Tokenizer, ids: Sequence[int]) -> dict[int, int]:
    """For each count of bytes that are not spaces, how many tokens spell them."""
    known = takewhile(lambda token: token < len(tokenizer.definition.tokens), ids)
    sizes = (len(tokenizer.token_bytes(token).replace(b" ", b"")) for token in known)
    return {size: count for count, size in reversed(list(enumerate(accumulate(sizes, initial=0))))}


def _summed_divergence(threads: int, output: Output, differing: Sequence[tuple[Ids, Ids]]) -> float:
    context = max(len(ids) for pair in differing for ids in pair) + ANSWER_TOKENS
    with open_model(output.paths, threads=threads, exact=False, context=context) as model:
        return sum(answer_divergence(model, *pair) for pair in differing if all(pair))


def _failed(summary: str, figures: dict[str, Any], examples: Sequence[Example] = ()) -> Check:
    figures = figures | {"works": False}
    return Check(
        name=NAME, status="failed", summary=summary, figures=figures, examples=tuple(examples), effect="chat"
    )


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=3,
    revision=2,
    run=lambda subject, work: ollama(subject.source, subject.built, subject.resources, subject.results, work),
    applies=lambda subject: generating(subject.built.outputs),
    needs=("ollama",),
    in_each_runtime=False,
)
