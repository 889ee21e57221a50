"""The fixed text that a template puts around the messages of a plain chat, read off its renderings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .conversations import assistant, system, user
from .render import Chat, Message, Renderer

RULES, ASK, REPLY, AGAIN = "Rules here", "First question", "An answer", "Second question"
HISTORY = [user(ASK), assistant(REPLY), user(AGAIN)]


@dataclass(frozen=True)
class Layout:
    """The texts between contents. `opening` leads to the first question if there is no system prompt."""

    opening: str
    before_system: str
    after_system: str
    after_question: str
    after_answer: str
    after_last_question: str

    @property
    def default_system(self) -> str | None:
        """The system prompt that the template writes if it is given none."""
        around = f"{re.escape(self.before_system)}(.+){re.escape(self.after_system)}"
        return found[1] if (found := re.fullmatch(around, self.opening, re.DOTALL)) else None

    def render(self, messages: Sequence[Message]) -> str | None:
        """None unless they are texts that alternate, from an optional system prompt to a question."""
        roles, contents = " ".join(m["role"] for m in messages), [m.get("content") for m in messages]
        if not re.fullmatch("(system )?(user assistant )*user", roles) or not all(
            isinstance(c, str) for c in contents
        ):
            return None
        text = self.opening
        if roles.startswith("system") and ((rules := contents.pop(0)) or self.default_system):
            text = f"{self.before_system}{rules}{self.after_system}"
        for question, answer in zip(contents[:-1:2], contents[1::2], strict=True):
            text += f"{question}{self.after_question}{answer}{self.after_answer}"
        return f"{text}{contents[-1]}{self.after_last_question}"


def find_layout(renderer: Renderer, added_bos: str) -> Layout | None:
    """None for a template that moves its messages about, counts them, or writes the date."""

    def rendered(messages: Sequence[Message]) -> str:
        return renderer.text(Chat(messages)).removeprefix(added_bos)

    if any("strftime_now" in template for template in renderer.templates.values()):
        return None
    if not (turns := re.fullmatch(f"(.*){ASK}(.*){REPLY}(.*){AGAIN}(.*)", rendered(HISTORY), re.DOTALL)):
        return None
    opening, *between = turns.groups()
    # Where the source takes no system prompt, Ollama's goes before the first question.
    with_system = re.match(f"(.*){RULES}(.*){ASK}", rendered([system(RULES), *HISTORY]), re.DOTALL)
    layout = Layout(opening, *(with_system.groups() if with_system else (opening, "\n\n")), *between)
    trials = [HISTORY[:1], [*HISTORY, assistant(REPLY), user(AGAIN)], [system(RULES), *HISTORY]]
    return layout if all(rendered(trial) in ("", layout.render(trial)) for trial in trials) else None
