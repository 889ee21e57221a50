"""In a short greedy chat, a trained model ends its answer.

`stop_tokens` shows that llama.cpp would stop at the right tokens, but not that the model ever writes one. A
fine-tune whose training masked EOS as padding never does, and runs on until the context is full. Only running
the file shows that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from ...convert.vocab.size import lost_tokens
from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Tokenizer
from ...formats import vocab as keys
from ...formats.mapped import model_kind, predicts_tokens
from ...formats.output import Output
from ...formats.report import Check, Example, Status, not_run
from ...runtime.model import Generation, open_model
from ...text.chat.conversations import THINKING_OFF, user
from ...text.chat.render import Chat, Renderer
from ...text.chat.stops import describe
from ..definition import CheckDefinition
from ..serving import largest_runnable
from ..subject import Resources, Results, Source
from .quality import is_trained

NAME = "chat_stops"
QUESTIONS = ("What is the capital of France?", "Say hello.", "What is two plus two? Answer with one word.")
BRIEF = {**THINKING_OFF, "reasoning_effort": "low"}
BUDGET = 160
# Random weights never stop, so a few tokens are enough to show that the file generates.
UNTRAINED_BUDGET = 8


@dataclass(frozen=True)
class Answer:
    question: str
    generation: Generation
    still_thinking: bool


def chat_stops(
    source: Source, outputs: Sequence[Output], resources: Resources, results: Results
) -> list[Check]:
    """One greedy chat, in the largest sound file that fits in memory."""
    output = largest_runnable(outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output]
    if not predicts_tokens(model_kind(output.headers[0])):
        return []  # Embedding models that were tuned from a chat model still carry its template.
    return [chat_with(output, source, resources.threads, is_trained([*results.this_run, *results.earlier]))]


def chat_with(output: Output, source: Source, threads: int, trained: bool | None) -> Check:
    """Only a model known to be `trained` can fail."""
    questions, budget = (QUESTIONS[:1], UNTRAINED_BUDGET) if trained is False else (QUESTIONS, BUDGET)
    prompts = _prompts(source.tokenizer, questions)
    if not prompts:
        return not_run(NAME, "The template rejects a simple question.")
    try:
        answers = _answers(output, source, threads, prompts, budget)
    except ChildFailed as failure:
        return Check(name=NAME, status="failed", summary=failure.cause, effect="chat")
    status, summary = _verdict(
        source.tokenizer, answers, trained, len(output.headers[0].get(keys.TOKENS) or ())
    )
    figures: dict[str, JsonValue] = {
        "quant": output.quant,
        "tokens": [len(answer.generation.ids) for answer in answers],
        "stopped": answers[-1].generation.stopped,
    }
    if status != "failed":
        return Check(name=NAME, status=status, summary=summary, figures=figures)
    examples = tuple(
        Example(
            text=a.generation.text[:400],
            cause=f'Asked "{a.question}", the model wrote this and did not stop.',
        )
        for a in answers
    )
    return Check(name=NAME, status=status, summary=summary, figures=figures, examples=examples, effect="chat")


def _prompts(tokenizer: Tokenizer, questions: tuple[str, ...]) -> dict[str, str]:
    """A template may reject a switch that it knows by another meaning."""
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        texts = {
            question: renderer.text(Chat([user(question)], variables=BRIEF))
            or renderer.text(Chat([user(question)]))
            for question in questions
        }
    return {question: text for question, text in texts.items() if text}


def _answers(
    output: Output, source: Source, threads: int, prompts: dict[str, str], budget: int
) -> list[Answer]:
    """Up to the first one that stops."""
    reasoning = source.roles.behaviour.reasoning
    encoded = source.tokenizer.encode(list(prompts.values()))
    context = max(map(len, encoded)) + budget
    answers = []
    with (
        step("Chatting with the file"),
        open_model(output.paths, threads=threads, exact=False, context=context) as model,
    ):
        for (question, prompt), ids in zip(prompts.items(), encoded, strict=True):
            generation = model.generate(ids, budget)
            after_question = prompt.rpartition(question)[2] + generation.text
            answers.append(
                Answer(question, generation, bool(reasoning and reasoning.is_open(after_question)))
            )
            if generation.stopped:
                break
    return answers


def _verdict(
    tokenizer: Tokenizer, answers: list[Answer], trained: bool | None, rows: int
) -> tuple[Status, str]:
    last = answers[-1].generation
    if last.stopped:
        end = describe(tokenizer, last.ids[-1:])
        return "passed", f"A greedy answer stops after {len(last.ids) - 1} tokens, at {end}."
    ran_on = f"No greedy answer stopped within {len(last.ids)} tokens"
    if not trained:
        return "not_run", f"{ran_on}, which says nothing of a model that is not known to be trained."
    if any(answer.still_thinking for answer in answers):
        return "not_run", f"Inconclusive. {ran_on}, but the model was still inside its thinking block."
    count = len(tokenizer.definition.tokens)
    unknown = [token for answer in answers for token in answer.generation.ids if token >= count]
    if unknown:
        return "failed", (
            f"{ran_on}. The model writes the token {unknown[0]}, which this tokenizer lacks: "
            f"there are {rows:,} "
            f"rows for {count:,} tokens. Use the tokenizer that the model was trained with."
        )
    lost = lost_tokens(tokenizer, rows)
    if lost:
        return "failed", f"{ran_on}. {lost}"
    return "failed", (
        f"{ran_on}. If stop_tokens passed, the fault is in the weights: training may have masked EOS as "
        "padding. For a base model that only carries a template, waive this check."
    )


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=1,
    revision=1,
    run=lambda subject, _: chat_stops(
        subject.source, subject.built.outputs, subject.resources, subject.results
    ),
    applies=lambda subject: subject.built.outputs and subject.source.tokenizer.templates,
)
