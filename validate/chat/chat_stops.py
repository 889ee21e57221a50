"""The check `chat_stops`: in a short greedy chat, a trained model ends its answer."""

from dataclasses import dataclass

from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Tokenizer
from ...formats.output import Output
from ...formats.report import Check, Example, Status
from ...runtime.model import Generation, open_model
from ...text.chat.conversations import THINKING_OFF, user
from ...text.chat.render import Chat, Renderer
from ...text.chat.roles import Roles
from ...text.chat.stops import describe
from .scene import is_embedder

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


def check_chat_stops(
    output: Output, tokenizer: Tokenizer, roles: Roles, *, trained: bool | None, threads: int
) -> Check | None:
    """Only a model known to be `trained` can fail. Nothing is returned for one that cannot chat."""
    if not tokenizer.templates or is_embedder(output.headers()[0]):
        return None
    prompts = _prompts(tokenizer, QUESTIONS[:1] if trained is False else QUESTIONS)
    if not prompts:
        return Check(name=NAME, status="not_run", summary="The template rejects a simple question.")
    try:
        answers = _answers(
            output, tokenizer, roles, prompts, UNTRAINED_BUDGET if trained is False else BUDGET, threads
        )
    except ChildFailed as failure:
        return Check(name=NAME, status="failed", summary=failure.cause, effect="chat")
    status, summary = _verdict(tokenizer, answers, trained)
    return Check(
        name=NAME,
        status=status,
        summary=summary,
        files=output.names,
        figures={
            "quant": output.quant,
            "tokens": [len(answer.generation.ids) for answer in answers],
            "stopped": answers[-1].generation.stopped,
        },
        examples=tuple(
            Example(text=answer.generation.text[:400], cause=f"The answer to: {answer.question}")
            for answer in answers
            if status == "failed"
        ),
        effect="chat" if status == "failed" else None,
    )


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
    output: Output, tokenizer: Tokenizer, roles: Roles, prompts: dict[str, str], budget: int, threads: int
) -> list[Answer]:
    """Up to the first one that stops."""
    block, encoded, answers = roles.behaviour.reasoning, tokenizer.encode(list(prompts.values())), []
    context = max(map(len, encoded)) + budget
    with (
        step("Chatting with the file"),
        open_model(output.paths, threads=threads, exact=False, context=context) as model,
    ):
        for (question, prompt), ids in zip(prompts.items(), encoded, strict=True):
            made = model.generate(ids, budget)
            answers.append(
                Answer(
                    question, made, bool(block and block.is_open(prompt.rpartition(question)[2] + made.text))
                )
            )
            if made.stopped:
                break
    return answers


def _verdict(tokenizer: Tokenizer, answers: list[Answer], trained: bool | None) -> tuple[Status, str]:
    last = answers[-1].generation
    if last.stopped:
        end = describe(tokenizer, last.ids[-1:])
        return "passed", f"A greedy answer stops after {len(last.ids) - 1} tokens, at {end}."
    ran_on = f"No greedy answer stopped within {len(last.ids)} tokens"
    if not trained:
        return "not_run", f"{ran_on}, which says nothing of a model that is not known to be trained."
    if any(answer.still_thinking for answer in answers):
        return "not_run", f"Inconclusive. {ran_on}, but the model was still inside its thinking block."
    return "failed", (
        f"{ran_on}. If stop_tokens passed, the fault is in the weights: training may have masked EOS as "
        "padding. For a base model that only carries a template, waive this check."
    )
