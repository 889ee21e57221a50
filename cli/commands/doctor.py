"""`doctor`."""

from ...core.errors import UsageError
from ..command import Result, command


@command("doctor", "")
def doctor_command(runtime: tuple[str, ...] = ()) -> Result:
    """Show what is installed, which checks can run, and how to get the others."""
    from ...pipeline.commands.doctor import doctor
    from ..tables import say, show_table

    diagnosis = doctor(runtime)

    def show() -> None:
        show_table(["", ""], [(part.name, part.found or "missing") for part in diagnosis.parts])
        say()
        say(f"These checks can run: {', '.join(diagnosis.can_run) or 'none'}.")
        for part in diagnosis.parts:
            if part.remedy:
                lost = f"{', '.join(part.checks)} cannot run" if part.checks else "nothing can go to the Hub"
                say(f"Without {part.name}, {lost}. To get it: {part.remedy}")

    return Result(diagnosis, show, 0 if diagnosis.can_run else UsageError.exit_code)
