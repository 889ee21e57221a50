"""With llama-server's /v1/embeddings, each question finds the passage that it finds in the source.

This is the job that an embedding model is downloaded for. The server's vectors are first held to those of the
same file on the source's ids, which shows a fault in tokenizing apart from the quant's own error.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...convert.checkpoint.sentences import default_prompt
from ...core.child import ChildFailed
from ...core.events import step
from ...formats.output import Output
from ...formats.proof import Input
from ...formats.report import Check, Example
from ...measure.metrics import cosines
from ...measure.texts import builtin_questions
from ...runtime.ggml import Floats
from ...runtime.model import open_model
from ...runtime.server import MODEL_SECONDS, Refusal, find_server, running_server
from ..definition import CheckDefinition
from ..effects import MATERIAL_COSINE, is_untrained
from ..ranking import CONTEXT, question_pairs, source_answers, wrong_tops
from ..serving import context_of, largest_runnable
from ..subject import Resources, Results, Source

NAME = "retrieval"


def retrieval(
    source: Source, outputs: Sequence[Output], resources: Resources, results: Results
) -> list[Check]:
    output = largest_runnable(outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output]
    try:
        with step("Finding passages"):
            return [_judge(source, resources, results, output)]
    except ChildFailed as failure:
        return [_failed(f"{output.quant} gives no embeddings: {failure.cause}")]


def _judge(source: Source, resources: Resources, results: Results, output: Output) -> Check:
    questions = [each["question"] for each in builtin_questions()]
    passages = [passage for _, passage in question_pairs()]
    texts = [default_prompt(source.files) + text for text in (*questions, *passages)]
    inputs = [Input(tuple(source.encode(text))) for text in texts]
    context = context_of(output, CONTEXT)
    served = _served_embeddings(output, texts, context)
    # The same file on the source's ids, so that the quant's own error takes no part.
    with open_model(output.paths, threads=resources.threads, exact=False, context=context) as file:
        direct = np.array([file.pooled(each.ids) for each in inputs])
    if served.shape != direct.shape or not cosines(direct, served).mean() >= MATERIAL_COSINE:
        return _failed(f"llama-server's embeddings for {output.quant} are not those of the source's ids.")

    expected, found = (
        _similarities(rows, len(questions)) for rows in (source_answers(source, resources, inputs), served)
    )
    wrong = [] if is_untrained(source.model, results) else wrong_tops(expected, found)
    figures: dict[str, Any] = {"quant": output.quant, "questions": len(questions), "other_top": len(wrong)}
    if not wrong:
        summary = (
            f"In llama-server, {output.quant} finds the source's best of {len(passages)} passages "
            f"for {len(questions)} questions."
        )
        return Check(name=NAME, status="passed", summary=summary, figures=figures)
    share = f"{len(wrong)} of {len(questions)} questions"
    summary = f"For {share}, {output.quant} finds another passage than the source does."
    example = Example(text=questions[wrong[0]], cause=f"It finds this: {passages[found[wrong[0]].argmax()]}")
    return _failed(summary).model_copy(update={"figures": figures, "examples": (example,)})


def _served_embeddings(output: Output, texts: Sequence[str], context: int) -> Floats:
    program = find_server()
    assert program
    with running_server(program, output.paths[0], "--embeddings", "--ctx-size", str(context)) as server:
        reply = server.request("/v1/embeddings", {"input": texts}, MODEL_SECONDS)
    if isinstance(reply, Refusal):
        raise ChildFailed(reply.message)
    return np.array(
        [row["embedding"] for row in sorted(reply["data"], key=lambda row: row["index"])], np.float32
    )


def _similarities(embeddings: Floats, questions: int) -> Floats:
    units = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-30)
    similarities: Floats = units[:questions] @ units[questions:].T
    return similarities


def _failed(summary: str) -> Check:
    return Check(name=NAME, status="failed", summary=summary, effect="weights")


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=5,
    revision=1,
    needs_checkpoint=True,
    run=lambda subject, _: retrieval(
        subject.source, subject.built.outputs, subject.resources, subject.results
    ),
    applies=lambda subject: (
        subject.built.outputs and subject.source.model and subject.source.model.kind == "embedding"
    ),
    needs=("torch", "llama-server"),
)
