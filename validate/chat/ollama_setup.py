"""The settings that bring Ollama to the source's prompt. They come from the source alone."""

from dataclasses import dataclass

from ...convert.checkpoint.generation import sampling_defaults
from ...formats.ollama import OllamaSettings, can_be_quoted
from ...formats.sampling import SAMPLING_PREFIX, sampling_keys
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.layout import Layout, find_layout
from ...text.chat.render import Renderer
from ..subject import Subject

SAMPLING = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}
NOT_IN_OLLAMA = (f"{SAMPLING_PREFIX}xtc", f"{SAMPLING_PREFIX}mirostat")


@dataclass(frozen=True)
class OllamaSetup:
    """Ollama puts `added_bos` before each prompt by itself."""

    settings: OllamaSettings
    layout: Layout | None
    added_bos: str


def ollama_setup(subject: Subject) -> OllamaSetup:
    tokenizer, behaviour = subject.tokenizer, subject.roles.behaviour
    added_bos = "".join(tokenizer.definition.tokens[token] for token in tokenizer.framing[0])
    sampling = {
        SAMPLING.get(name := key.removeprefix(SAMPLING_PREFIX), name): _shortest(value.data)
        for key, value in (sampling_defaults(subject.files) | sampling_keys(subject.recipe.metadata)).items()
        if not key.startswith(NOT_IN_OLLAMA)
    }
    layout = None
    if tokenizer.templates:
        with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
            layout = find_layout(renderer, added_bos)
    if not layout:
        return OllamaSetup(OllamaSettings(sampling=sampling), None, added_bos)
    renderings = dict(zip(CONVERSATIONS, behaviour.renderings, strict=False))
    takes_tools = (
        isinstance(renderings.get("tools"), str) and renderings["tools"] != renderings["one question"]
    )
    system = layout.default_system if can_be_quoted(layout.default_system or "") else None
    stops = [token.text for token in tokenizer.added_tokens if token.id in subject.roles.stops.reasons]
    settings = OllamaSettings(
        template=_go_template(layout, system_is_set=bool(system)),
        partial=takes_tools or bool(behaviour.reasoning),
        system=system,
        stop=tuple(text for text in stops if text.isprintable() and '"' not in text),
        sampling=sampling,
    )
    return OllamaSetup(settings, layout, added_bos)


def _shortest(number: int | float) -> int | float:
    """Without the digits that F32 adds."""
    return number if isinstance(number, int) else float(f"{number:.6g}")


def _go_template(layout: Layout, system_is_set: bool) -> str:
    start = _go_text(layout.before_system) + "{{ .System }}" + _go_text(layout.after_system)
    if not system_is_set:
        start = "{{ if .System }}" + start + "{{ else }}" + _go_text(layout.opening) + "{{ end }}"
    return "".join([
        start,
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{ if eq .Role "user" }}{{ .Content }}',
        "{{ if $last }}", _go_text(layout.after_last_question),
        "{{ else }}", _go_text(layout.after_question), "{{ end }}",
        '{{ else if eq .Role "assistant" }}{{ .Content }}',
        "{{ if not $last }}", _go_text(layout.after_answer), "{{ end }}",
        "{{ end }}{{ end }}",
    ])  # fmt: skip


def _go_text(text: str) -> str:
    """As it is if that is safe, and else as a Go string, so that it stays text."""
    if not text or (can_be_quoted(text) and "{" not in text):
        return text
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '{{ "' + "".join(escaped) + '" }}'
