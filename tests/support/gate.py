"""Running some stages of the gate, on no more of a source than they read."""

from types import SimpleNamespace

from ggufpress.core.tokenizer import AddedToken
from ggufpress.recipes.schema import Recipe
from ggufpress.validate.gate import CHECKS, run_checks
from ggufpress.validate.subject import Subject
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


def subject_of(tokenizer, scratch, *, recipe=None, **fields):
    defaults = {"files": None, "roles": None, "probes": ProbeOptions(threads=1), "memory": PLENTY}
    recipe = Recipe(source="lab/model", **recipe or {})
    return Subject(tokenizer=tokenizer, scratch=scratch, recipe=recipe, **defaults | fields)


def checks_of(subject, *stages):
    return {check.name: check for check in run_checks(subject, stages)}


def read_back(model, *outputs, encode=encode):
    subject = subject_of(tokenizer_of(encode), outputs[0].paths[0].parent, model=model, outputs=outputs)
    return list(CHECKS["read_back"].run(subject))
