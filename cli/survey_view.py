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
    for task in (*survey.failed, *survey.stale, *survey.published, *survey.current):
        place = f"{task.source} to {task.destination}" if task.source and task.destination else task.source
        show_table(["", "", ""], [(task.status, task.recipe, place)])
        errors = f"Error: {task.error}".splitlines() if task.error else []
        sizes = [f"{name}: {human_size(size)}" for name, size in task.files.items()]
        for detail in (*errors, *task.reasons, *sizes, *filter(None, [task.url])):
            say(f"  {detail}")
    say(", ".join(f"{len(tasks)} {status}" for status, tasks in survey) + ".")
