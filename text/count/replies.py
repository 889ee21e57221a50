"""The text that a model generated, put together again from the message that a server made of it."""

import re
from collections.abc import Sequence

from ...core.tokenizer import Tokenizer
from ..chat.conversations import TIDES, assistant, user
from ..chat.dialect import QUESTION, joined
from ..chat.markup import shared_length
from ..chat.render import Chat, Message, Rejection, Rendering, reasoning_of
from ..chat.roles import Roles
from ..rows.lines import RowError


class Replies:
    """The template writes the answer and the calls. Many drop the thought, so that is added here."""

    def __init__(self, tokenizer: Tokenizer, roles: Roles) -> None:
        self._behaviour = roles.behaviour
        self._has_template = bool(tokenizer.templates)
        self._ends = [tokenizer.token_bytes(token).decode(errors="replace") for token in roles.stops.reasons]

    def chat(self, message: Message) -> Chat | None:
        """What must be rendered for `texts`, if anything."""
        calls = message.get("tool_calls")
        content = _content(message)
        if calls and not self._behaviour.dialect.shows_calls:
            raise RowError("the completion has tool_calls, and the model has no template that writes them")
        if not calls and not (self._has_template and content and not self._holds_tags(content)):
            return None
        turn = assistant(content, tool_calls=calls) if calls else assistant(content)
        return self._behaviour.dialect.adapt(Chat([user(QUESTION), turn], [TIDES] if calls else None, False))

    def texts(self, message: Message, rendering: Rendering | None, opened: bool) -> Sequence[str]:
        """One text; or the thought and the answer, where no tags are known that would join them."""
        if isinstance(rendering, Rejection):
            raise RowError(f"the template rejects the completion: {rendering.reason}")
        content = _content(message)
        thought = reasoning_of(message) or ""
        answer = content if rendering is None else self._generated(rendering, content)
        tags = self._behaviour.reasoning
        if tags is None:
            return [thought, answer] if thought else [answer]
        if not thought and (not opened or tags.closing in content):
            return [answer]
        block = ("" if opened else tags.opening + tags.padding) + thought.strip("\n")
        if not answer:
            return [block]
        return [block + (tags.padding if thought else "") + tags.closing + tags.gap + answer]

    def _holds_tags(self, content: str) -> bool:
        """Such content is the model's raw output, which a template would take apart."""
        tags = self._behaviour.reasoning
        return tags is not None and (tags.opening in content or tags.closing in content)

    def _generated(self, rendering: str, content: str) -> str:
        turn, tags = self._behaviour.turn, self._behaviour.reasoning
        text = rendering.partition(QUESTION)[2]
        text = text[shared_length(text, turn.header) :]
        if tags and not content.lstrip().startswith((tags.opening, tags.closing)):
            # Templates give an answer without reasoning an empty block, which the model did not write.
            text = re.sub(rf"\A\s*({re.escape(tags.opening)})?\s*{re.escape(tags.closing)}\s*", "", text)
        # The turn ends at the first end token that the message itself does not hold.
        ends = [text.find(end) for end in self._ends if end and end in text and end not in content]
        return text[: min(ends)] if ends else text.removesuffix(turn.footer)


def _content(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else joined(content)
