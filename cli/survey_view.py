"""What `watch` and `republish` found or did, in the terminal."""

from ..core.sizes import human_size
from ..formats.outcomes import Survey, Task
from .command import Result
from .tables import say, show_table

STANDARD_RUNNER, STANDARD_DISK = "ubuntu-latest", 14 * 10**9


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
        for detail in (*errors, *task.reasons, *sizes, *_runner_needed(task), *filter(None, [task.url])):
            say(f"  {detail}")
    say(", ".join(f"{len(tasks)} {status}" for status, tasks in survey) + ".")


def _runner_needed(task: Task) -> list[str]:
    if not task.least_disk:
        return []
    needs = f"Its runner, {task.runner}, needs over {human_size(task.least_disk)} of disk."
    if task.runner == STANDARD_RUNNER and task.least_disk > STANDARD_DISK:
        return [f"{needs} GitHub promises {human_size(STANDARD_DISK)}, so set a larger runner in the recipe."]
    return [needs]
