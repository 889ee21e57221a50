"""Running the baseline once, and then each file on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from ...core.events import step
from ...formats.comparison import ComparedFile
from ...formats.output import Output
from ...measure.evaluation import Evaluation
from ...measure.figures import ByRow, KeptAnswers, compare_rows, figures_of, keep_answers
from ...measure.tool_calls import CallPrompt, make_calls
from ...runtime.model import open_model
from ...validate.serving import context_of

SPEED_PROMPT, SPEED_ANSWER = 256, 32


@dataclass(frozen=True)
class Trial:
    """The baseline's `answers`, and its `calls` by the prompts at which it made one."""

    answers: KeptAnswers
    calls: dict[CallPrompt, str]
    threads: int

    def run(self, output: Output, row: ComparedFile) -> tuple[ComparedFile, ByRow]:
        evaluation = self.answers.evaluation
        with step(f"Running {row.path}"):
            rows = compare_rows(self.answers, evaluation.answers(output.paths, self.threads))
            measures = figures_of(self.answers, rows)
            found = {"by_text": measures.pop("by_text"), "measures": measures}
            if evaluation.kind == "causal":
                found |= self._in_use(output)
        return row.model_copy(update=found), rows

    def _in_use(self, output: Output) -> dict[str, float | None]:
        length = context_of(output, SPEED_PROMPT + SPEED_ANSWER)
        ids = list(islice(cycle(self.answers.evaluation.windows[0].ids), length))
        prompts = list(self.calls)
        with open_model(
            output.paths, threads=self.threads, exact=False, context=_context(prompts, length)
        ) as model:
            reading, writing = model.speeds(ids[:-SPEED_ANSWER], ids[-SPEED_ANSWER:])
            made = make_calls(model, prompts)
        same = sum(call == self.calls[prompt] for prompt, call in zip(prompts, made, strict=True))
        return {
            "prompt_speed": round(reading, 1),
            "generation_speed": round(writing, 1),
            "same_calls": same if prompts else None,
        }


def run_baseline(
    paths: Sequence[Path], evaluation: Evaluation, prompts: Sequence[CallPrompt], folder: Path, threads: int
) -> Trial:
    calls = {}
    with step("Running the baseline"):
        answers = keep_answers(evaluation, evaluation.answers(paths, threads), folder)
        if prompts:
            with open_model(paths, threads=threads, exact=False, context=_context(prompts, 0)) as model:
                made = zip(prompts, make_calls(model, prompts), strict=True)
                calls = {prompt: call for prompt, call in made if call}
    return Trial(answers, calls, threads)


def _context(prompts: Sequence[CallPrompt], least: int) -> int:
    return max([least, *(len(prompt.ids) + prompt.budget for prompt in prompts)])
