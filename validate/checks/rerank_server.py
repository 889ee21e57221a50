"""llama-server's /v1/rerank puts passages in the source's order.

The server builds a reranker's input by itself, so a file that computes rightly can still get the wrong
prompt. Its scores are first held to those of the same file on the source's ids. Then the best passage for
each built-in question must be the source's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...convert.checkpoint.ranking import RERANK_PROMPT
from ...core.child import ChildFailed
from ...core.events import step
from ...formats.mapped import TOKEN_TYPES
from ...formats.output import Output
from ...formats.proof import Input
from ...formats.report import Check, Example, Limit
from ...formats.vocab import RERANK_TEMPLATE
from ...measure.texts import builtin_questions
from ...runtime.ggml import Floats
from ...runtime.model import open_model
from ...runtime.server import MODEL_SECONDS, Refusal, find_server, running_server
from ..definition import CheckDefinition
from ..effects import MATERIAL_SCORE, is_untrained
from ..ranking import CONTEXT, encoded_pairs, question_pairs, source_answers, wrong_tops
from ..serving import context_of, largest_runnable
from ..subject import Resources, Results, Source

NAME = "rerank_server"
# A chance in F32 tells no odds beyond these apart.
LARGEST_LOG_ODDS = 12


def rerank_server(
    source: Source, outputs: Sequence[Output], resources: Resources, results: Results
) -> list[Check]:
    output = largest_runnable(outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output]
    try:
        with step("Ranking passages"):
            return [_judge(source, resources, results, output)]
    except ChildFailed as failure:
        return [_failed(f"{output.quant} does not rank: {failure.cause}")]


def _judge(source: Source, resources: Resources, results: Results, output: Output) -> Check:
    model = source.model
    questions = builtin_questions()
    assert model
    if RERANK_TEMPLATE in model.metadata:
        prompts = [RERANK_PROMPT.format(query=query, document=passage) for query, passage in question_pairs()]
        inputs = [Input(tuple(ids)) for ids in source.tokenizer.encode(prompts)]
    else:
        inputs = encoded_pairs(source.files, resources.scratch)
    context = context_of(output, CONTEXT)
    # The same file on the source's ids, so that the quant's own error takes no part.
    with open_model(
        output.paths, threads=resources.threads, exact=False, context=context, ranks=True
    ) as file:
        direct = np.array([file.pooled(each.ids)[0] for each in inputs]).reshape(len(questions), -1)
    served, tokens = _served_scores(output, context)
    if RERANK_TEMPLATE in model.metadata:  # A decoder's score is the chance of "yes".
        served = np.log(np.clip(served, 1e-9, 1)) - np.log(np.clip(1 - served, 1e-9, 1))
        served, direct = (np.clip(scores, -LARGEST_LOG_ODDS, LARGEST_LOG_ODDS) for scores in (served, direct))
    if tokens != sum(len(each.ids) for each in inputs) or not abs(served - direct).mean() <= MATERIAL_SCORE:
        return _failed(
            f"llama-server's scores for {output.quant} are not those of the source's prompt and ids."
        )

    expected = source_answers(source, resources, inputs)[:, 0].reshape(direct.shape)
    wrong = [] if is_untrained(source.model, results) else wrong_tops(expected, served)
    figures: dict[str, Any] = {"quant": output.quant, "questions": len(questions), "other_top": len(wrong)}
    figures["score_difference"] = float(f"{abs(expected - served).mean():.2g}")
    if not wrong:
        summary = (
            f"In llama-server, {output.quant} finds the source's best passage for {len(questions)} questions."
        )
        return Check(name=NAME, status="passed", summary=summary, figures=figures)
    share = f"{len(wrong)} of {len(questions)} questions"
    summary = f"For {share}, {output.quant} puts another passage first than the source does."
    setting = next((each for each in model.ignored if each.name == TOKEN_TYPES), None)
    if setting:
        limit = Limit(
            name=TOKEN_TYPES, description=f"{setting.description} {summary}", ordinary=True, material=True
        )
        return Check(name=NAME, status="limited", summary=summary, figures=figures, limits=(limit,))
    question = questions[wrong[0]]
    chosen = served[wrong[0]].argmax()
    example = Example(
        text=question["question"], cause=f"llama-server puts this first: {question['passages'][chosen]}"
    )
    return _failed(summary).model_copy(update={"figures": figures, "examples": (example,)})


def _served_scores(output: Output, context: int) -> tuple[Floats, int]:
    """A row for each question, and the tokens that the server counted."""
    program = find_server()
    rows = []
    tokens = 0
    assert program
    with running_server(program, output.paths[0], "--reranking", "--ctx-size", str(context)) as server:
        for each in builtin_questions():
            reply = server.request(
                "/v1/rerank", {"query": each["question"], "documents": each["passages"]}, MODEL_SECONDS
            )
            if isinstance(reply, Refusal):
                raise ChildFailed(reply.message)
            rows.append(
                [row["relevance_score"] for row in sorted(reply["results"], key=lambda row: row["index"])]
            )
            tokens += reply["usage"]["prompt_tokens"]
    return np.array(rows), tokens


def _failed(summary: str) -> Check:
    return Check(name=NAME, status="failed", summary=summary, effect="weights")


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=4,
    revision=2,
    needs_checkpoint=True,
    run=lambda subject, _: rerank_server(
        subject.source, subject.built.outputs, subject.resources, subject.results
    ),
    applies=lambda subject: (
        subject.built.outputs and subject.source.model and subject.source.model.kind == "reranker"
    ),
    needs=("torch", "llama-server"),
    needed_to_publish=True,
)
