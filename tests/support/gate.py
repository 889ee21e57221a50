"""Running some stages of the gate, on no more of a source than they read."""

from contextlib import contextmanager
from dataclasses import fields
from types import SimpleNamespace

from ggufpress.core.tokenizer import AddedToken
from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.source_text import gate_subject, open_source_text
from ggufpress.recipes.options import Options
from ggufpress.recipes.schema import Recipe
from ggufpress.validate.gate import CHECKS, run_checks
from ggufpress.validate.subject import Built, Resources, Results, SharedWork, Source, Subject
from ggufpress.validate.vocab.probes import ProbeOptions
from support.synthetic import encode

PLENTY = 8 << 30


def tokenizer_of(encode, added=()):
    """For the checks of weights, which need ids and nothing else of a vocabulary."""
    return SimpleNamespace(
        encode=lambda texts, **_: list(map(encode, texts)),
        templates={},
        added_tokens=[AddedToken(token, "") for token in added],
    )


def subject_of(tokenizer, scratch, *, recipe=None, **given):
    """Each of the `given` values goes to the part of the subject that has a field of its name."""

    def part(kind, **defaults):
        own = {each.name: given.pop(each.name) for each in fields(kind) if each.name in given}
        return kind(**defaults | own)

    recipe = Recipe(source="lab/model", **recipe or {})
    probes = given.pop("probes", ProbeOptions(threads=1))
    source = part(Source, files=None, tokenizer=tokenizer, roles=None, recipe=recipe, probes=probes)
    resources = part(Resources, scratch=scratch, memory=PLENTY, threads=probes.threads)
    subject = Subject(source, resources, part(Built), part(Results))
    assert not given
    return subject


@contextmanager
def opened_subject(source, scratch):
    request = resolve(source, Options(threads=1))
    with open_source_text(request) as text:
        yield gate_subject(request, text, scratch)


def run_check(name, subject):
    with SharedWork(subject) as work:
        return list(CHECKS[name].run(subject, work))


def checks_of(subject, *stages):
    return {check.name: check for check in run_checks(subject, stages)}


def read_back(model, *outputs, encode=encode):
    subject = subject_of(tokenizer_of(encode), outputs[0].paths[0].parent, model=model, outputs=outputs)
    return run_check("read_back", subject)
