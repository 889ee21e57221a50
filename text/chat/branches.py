"""A template that records which way each of its conditions went, and the words that it looks for.

For use in the sandbox's process.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import meta, nodes, pass_context

from .sandbox import environment, time_to_compile

# No template can name this filter itself.
RECORDER = "record branch"
LONGEST_WORD = 40

# A condition's number in its template, and whether it held.
Branch = tuple[int, bool]


class TracedTemplate:
    """`values` has, for each key or variable, the constants that it is compared with."""

    def __init__(self, text: str) -> None:
        self.taken: set[Branch] = set()
        self.lines: list[int] = []
        environment().filters[RECORDER] = _record
        with time_to_compile(text):
            tree = environment().parse(text)
            self.variables = sorted(meta.find_undeclared_variables(tree) - environment().globals.keys())
            constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self.words = sorted({word for word in constants if 0 < len(word) <= LONGEST_WORD})
            self.values = _compared_values(tree)
            self._instrument(tree)
            self._template = environment().from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        global _running
        _running = self
        return self._template.render(variables)

    @property
    def untaken_lines(self) -> list[int]:
        """One for each way that a condition has not gone yet."""
        branches = ((number, held) for number in range(len(self.lines)) for held in (True, False))
        return sorted(self.lines[branch[0]] for branch in branches if branch not in self.taken)

    def _instrument(self, tree: nodes.Template) -> None:
        for node in list(tree.find_all((nodes.If, nodes.CondExpr, nodes.For))):
            assert isinstance(node, nodes.If | nodes.CondExpr | nodes.For)
            if node.test:
                node.test = self._recorded(node.test)  # type: ignore[arg-type]
        tree.set_environment(environment())

    def _recorded(self, test: nodes.Expr) -> nodes.Expr:
        """Each part of an `and` or `or` counts alone, so that meeting one of them is progress."""
        if isinstance(test, nodes.And | nodes.Or):
            test.left, test.right = self._recorded(test.left), self._recorded(test.right)
            return test
        self.lines.append(test.lineno)
        return nodes.Filter(
            test, RECORDER, [nodes.Const(len(self.lines) - 1)], [], None, None, lineno=test.lineno
        )


_running: TracedTemplate


@pass_context  # Else Jinja would call it while compiling a constant condition.
def _record(_: Any, value: Any, number: int) -> Any:
    _running.taken.add((number, bool(value)))
    return value


def _compared_values(tree: nodes.Template) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = defaultdict(list)
    for comparison in tree.find_all(nodes.Compare):
        sides = [comparison.expr, *(operand.expr for operand in comparison.ops)]
        constants = [constant for side in sides for constant in _constants(side)]
        for name in filter(None, map(_name_of, sides)):
            values[name] += constants
    return dict(values)


def _constants(node: nodes.Node) -> Iterator[Any]:
    for item in node.items if isinstance(node, nodes.List | nodes.Tuple) else [node]:
        if isinstance(item, nodes.Const):
            yield item.value


def _name_of(node: nodes.Node | None) -> str | None:
    """`role`, for `message.role`, `message["role"] | lower`, `message.get("role")` and a variable `role`."""
    match node:
        case (
            nodes.Name(name=name) | nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name)))
        ):
            return name
        case nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=str(name)), *_]):
            return name
        case nodes.Filter():
            return _name_of(node.node)
    return None
