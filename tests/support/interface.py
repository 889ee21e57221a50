"""What programs may rely on, as lines of text. A later release may add lines, but lose none."""

import dataclasses
import inspect

from ggufpress import pipeline
from ggufpress.cli.main import main
from ggufpress.recipes.options import options_of


def promises():
    return sorted([*_commands(), *_api()])


def _commands():
    for name, command in main.commands.items():
        yield f"ggufpress {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place, each in enumerate(arguments):
            yield f"ggufpress {name} argument {place} nargs={each.nargs} required={each.required}"
        for each in command.params:
            if each in arguments:
                continue
            form = "flag" if each.is_flag else "repeated" if each.multiple else "value"
            for spelling in each.opts:
                yield f"ggufpress {name} {spelling} {form} required={each.required}"
                yield from (f"ggufpress {name} {spelling} {c}" for c in getattr(each.type, "choices", ()))


def _api():
    for name in pipeline.__all__:
        value = getattr(pipeline, name)
        yield name
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif issubclass(value, Exception):
            yield f"{name}.exit_code == {value.exit_code}"
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:])
        elif dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        else:
            yield from _fields(name, value)


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind == each.VAR_KEYWORD:
            yield from (f"{name}({option.name}=)" for option in options_of(name))
        elif each.kind == each.KEYWORD_ONLY:
            yield f"{name}({each.name}=)"
        else:
            yield f"{name}({place}: {each.name}) required={each.default is each.empty}"


def _fields(name, record):
    yield from (f"{name}.{key}" for key, value in vars(record).items() if isinstance(value, property))
    schema = record.model_json_schema(mode="serialization")
    for title, part in {name: schema, **schema.get("$defs", {})}.items():
        yield from (f"{name}: {title}.{field}" for field in part.get("properties", ()))
