"""llama-server's /v1/rerank gives the scores that were proved, from the same prompt and ids."""

import numpy as np
from pydantic import JsonValue

from ...convert.checkpoint.ranking import RERANK_PROMPT
from ...core.child import ChildFailed
from ...formats.report import Check, not_run, of_memory
from ...formats.vocab import RERANK_TEMPLATE
from ...runtime.model import open_model
from ...runtime.server import Refusal, find_server, running_server
from ..definition import CheckDefinition
from ..subject import Subject

NAME = "rerank_server"
QUERY = "How did the town protect itself from the river?"
DOCUMENTS = (
    "A wall was built along the bank, and the low streets were raised.",
    "Bread needs flour, water and time.",
)
CONTEXT = 512
# In log odds. The server takes other batches, which moves a quant's results a little.
TOLERANCE = 0.25


def rerank_server(subject: Subject) -> list[Check]:
    output, program = max(subject.outputs, key=lambda output: output.size), find_server()
    assert program
    if output.damage:
        return [not_run(NAME, f"{output.quant} is damaged.")]
    if output.size > subject.memory:
        reason = f"{output.quant} is too large for the memory allowed."
        return [not_run(NAME, reason, shortage=of_memory(output.size))]
    prompts = [RERANK_PROMPT.format(query=QUERY, document=document) for document in DOCUMENTS]
    try:
        with open_model(
            output.paths, threads=subject.threads, exact=False, context=CONTEXT, ranks=True
        ) as model:
            inputs = subject.tokenizer.encode(prompts)
            expected = [float(model.pooled(ids)[0]) for ids in inputs]
        with running_server(program, output.paths[0], "--reranking", "--ctx-size", str(CONTEXT)) as server:
            reply = server.request("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS})
    except ChildFailed as failure:
        reply = Refusal(failure.cause)
    if isinstance(reply, Refusal):
        return [
            Check(
                name=NAME,
                status="failed",
                summary=f"{output.quant} does not rank: {reply.message}",
                effect="weights",
            )
        ]
    chances = np.array(
        [row["relevance_score"] for row in sorted(reply["results"], key=lambda row: row["index"])]
    )
    low, high = (1 / (1 + np.exp(margin - np.array(expected))) for margin in (TOLERANCE, -TOLERANCE))
    same_length = reply["usage"]["prompt_tokens"] == sum(map(len, inputs))
    agrees = same_length and bool(((low - 1e-6 <= chances) & (chances <= high + 1e-6)).all())
    summary = (
        f"llama-server's scores for {output.quant} are{'' if agrees else ' not'} those of the source's "
        "prompt and ids."
    )
    figures: dict[str, JsonValue] = {"scores": [round(float(chance), 4) for chance in chances]}
    return [
        Check(
            name=NAME,
            status="passed" if agrees else "failed",
            summary=summary,
            figures=figures,
            effect=None if agrees else "weights",
        )
    ]


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=3,
    revision=1,
    run=rerank_server,
    applies=lambda subject: subject.outputs and subject.model and RERANK_TEMPLATE in subject.model.metadata,
    needs="llama-server",
    if_missing="llama-server is not on PATH.",
)
