"""What `watch` and `republish` found or did, in the terminal."""

from ..core.sizes import human_size
from ..formats.outcomes import Survey
from .command import Result
from .tables import say, show_table


def survey_result(survey: Survey) -> Result:
    return Result(
        survey, lambda: _show_survey(survey), max((task.exit_code for task in survey.failed), default=0)
    )


def _show_survey(survey: Survey) -> None:
    rows: list[tuple[str, ...]] = []
    for task in (*survey.failed, *survey.stale, *survey.published, *survey.current):
        sizes = [f"{name}: {human_size(size)}" for name, size in task.files.items()]
        details = [*(task.error or "").splitlines(), *task.reasons, *sizes, *filter(None, [task.url])]
        rows.append((task.status, task.recipe, task.source, task.destination, *(details[:1] or [""])))
        rows += [("", "", "", "", detail) for detail in details[1:]]
    if rows:
        show_table(["Status", "Recipe", "Source", "Destination", ""], rows)
    say(", ".join(f"{len(tasks)} {status}" for status, tasks in survey) + ".")
