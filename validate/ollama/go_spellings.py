"""Each `Spelling` as a named Go template.

Ollama gives a template no function for texts, and its `json` is compact and escapes HTML. So these go through
a text one character at a time.
"""

from string import Template

from .spellings import Serialized, Spelling, Stripped

# `len (slice $text 1)` is the place of the last byte, since Go's templates cannot subtract.
STRIP_LEFT = Template(
    "{{ range len $$text }}{{ if eq (slice $$text 0 1) $characters }}{{ $$text = slice $$text 1 }}"
    "{{ else }}{{ break }}{{ end }}{{ end }}"
)
STRIP_RIGHT = Template(
    "{{ range len $$text }}{{ $$last := len (slice $$text 1) }}{{ if eq (slice $$text $$last) $characters }}"
    "{{ $$text = slice $$text 0 $$last }}{{ else }}{{ break }}{{ end }}{{ end }}"
)
# `$taken` is what one step consumes, and `$given` what it writes.
SERIALIZE = r"""
{{ $rest := . }}{{ $inside := false }}{{ $margin := `` }}
{{ $held := `` }}{{ $escaped := `` }}{{ $quotes := `` }}
{{ range len . }}{{ if not $rest }}{{ break }}{{ end }}
  {{ $taken := printf "%.1s" $rest }}{{ $two := printf "%.2s" $rest }}{{ $six := printf "%.6s" $rest }}
  {{ $given := $taken }}
  {{ if and $inside (ne $taken "\x22") }}
    {{ if eq $six `\u003c` }}{{ $taken = $six }}{{ $given = "<" }}
    {{ else if eq $six `\u003e` }}{{ $taken = $six }}{{ $given = ">" }}
    {{ else if eq $six `\u0026` }}{{ $taken = $six }}{{ $given = "&" }}
    {{ else if eq $taken `\` }}{{ $taken = $two }}{{ $given = $two }}{{ end }}
    IN_STRING
  {{ else if eq $taken "\x22" }}{{ $inside = not $inside }}
    AT_QUOTE
  OTHERS
  {{ end }}{{ $given }}{{ $rest = slice $rest (len $taken) }}
{{ end }}
"""
SPACES = """{{ else if eq $taken "," ":" }}{{ $given = print $taken " " }}"""
INDENTS = r"""{{ else if eq $two "{}" "[]" }}{{ $taken = $two }}{{ $given = $two }}
  {{ else if eq $taken "{" "[" }}{{ $margin = print $margin STEP }}{{ $given = print $taken "\n" $margin }}
  {{ else if eq $taken "}" "]" }}{{ $margin = slice $margin (len STEP) }}
    {{ $given = print "\n" $margin $taken }}
  {{ else if eq $taken "," }}{{ $given = print ",\n" $margin }}
  {{ else if eq $taken ":" }}{{ $given = ": " }}"""
# Python chooses a string's quotes by what it holds, so the string is held back until it ends.
PYTHON_IN_STRING = r"""{{ if eq $given "\\\x22" }}{{ $given = "\x22" }}{{ $quotes = "double" }}{{ end }}
    {{ $held = print $held $given }}
    {{ if eq $given "'" }}{{ $given = `\'` }}{{ $quotes = or $quotes "single" }}{{ end }}
    {{ $escaped = print $escaped $given }}{{ $given = `` }}"""
PYTHON_AT_QUOTE = r"""{{ if $inside }}{{ $held = `` }}{{ $escaped = `` }}{{ $quotes = `` }}{{ $given = `` }}
    {{ else if eq $quotes "single" }}{{ $given = print $taken $held $taken }}
    {{ else }}{{ $given = print "'" $escaped "'" }}{{ end }}"""
PYTHON_WORDS = """
  {{ else if eq $two "tr" }}{{ $given = "T" }}{{ else if eq $two "fa" }}{{ $given = "F" }}
  {{ else if eq $two "nu" }}{{ $taken = "null" }}{{ $given = "None" }}"""


def definition(name: str, spelling: Spelling) -> list[str]:
    body = _stripping(spelling) if isinstance(spelling, Stripped) else _serializing(spelling)
    return [f'{{{{ define "{name}" }}}}', *(f"  {line}" for line in body if line.strip()), "{{ end }}"]


def quoted(text: str) -> str:
    """A Go string without two quotes in a row, at which a Modelfile's text might end."""
    names = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": r"\\", '"': r"\x22"}
    escaped = (names.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    return '"' + "".join(escaped) + '"'


def _stripping(spelling: Stripped) -> list[str]:
    sides = ((STRIP_LEFT, spelling.left), (STRIP_RIGHT, spelling.right))
    loops = [loop.substitute(characters=" ".join(map(quoted, side))) for loop, side in sides if side]
    return ["{{ $text := . }}", *loops, "{{ $text }}"]


def _serializing(spelling: Serialized) -> list[str]:
    parts = {"IN_STRING": "", "AT_QUOTE": "", "OTHERS": SPACES if spelling.spaced else ""}
    if spelling.indent:
        parts["OTHERS"] = INDENTS.replace("STEP", quoted(" " * spelling.indent))
    if spelling.as_python:
        parts = {"IN_STRING": PYTHON_IN_STRING, "AT_QUOTE": PYTHON_AT_QUOTE, "OTHERS": SPACES + PYTHON_WORDS}
    text = SERIALIZE
    for name, part in parts.items():
        text = text.replace(name, part)
    return text.splitlines()
