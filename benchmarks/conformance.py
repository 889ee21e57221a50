"""Choose and gate the vocabulary of each tokenizer in a folder, and print the table that the docs show."""

import json
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from ggufpress.convert.checkpoint.select import embedding_rows
from ggufpress.core.errors import GgufpressError
from ggufpress.core.source import FolderFiles
from ggufpress.formats import vocab as keys
from ggufpress.recipes.chat_tables import ChatTable, InfillTable
from ggufpress.runtime.vocab import Case, VocabRuntime
from ggufpress.text.chat.roles import find_roles, rendered_chats
from ggufpress.text.samples import beside_tokens, hard_texts
from ggufpress.validate.gate import CHECKS

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support.parts import GPT2, MINILM, SMOLLM2, hub_folder  # noqa: E402
from support.vocabs import copy_with_class, failures, limits_of, llama_cpp_vectors, open_vocab  # noqa: E402

HUB_MODELS = (
    SMOLLM2, GPT2, MINILM, "google-t5/t5-small", "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base",
)  # fmt: skip

# The folders whose vocabularies llama.cpp has test vectors for.
VECTORS = {
    "gpt2": "gpt-2", "bert-base-uncased": "bert-bge", "llama-3": "llama-bpe", "llama-2": "llama-spm",
    "qwen2.5": "qwen2", "falcon": "falcon", "deepseek-coder": "deepseek-coder", "phi-3": "phi-3",
}  # fmt: skip
COLUMNS = ("Tokenizer", "Reference", "Written as", "Wrong probes", "Limits", "Known ids", "Gate")


def own_probes(seed, added_tokens):
    return [("", text) for text in (*hard_texts(seed), *beside_tokens(added_tokens, seed))]


def count_equal(actual, expected):
    return sum(ours == theirs for ours, theirs in zip(actual, expected, strict=True))


def known_ids(folder, tokenizer, runtime):
    """(label, right, all) for the id lists that others have recorded."""
    recorded = folder / "reference-ids.jsonl"
    if recorded.exists():
        rows = [json.loads(line) for line in recorded.read_bytes().splitlines()]
        actual = tokenizer.encode([row["text"] for row in rows])
        yield "the real class", count_equal(actual, [row["ids"] for row in rows]), len(rows)
    if folder.name in VECTORS:
        texts, expected = llama_cpp_vectors(ROOT / ".cache" / "llama.cpp", VECTORS[folder.name])
        actual = runtime.tokenize([Case(text, parse_special=False) for text in texts])
        yield "llama.cpp", count_equal(actual, expected), len(texts)


def wrong_probes(vocab, texts, actual, folder):
    """Also against tokenizer.model, where the source has both files."""
    wrong = len(texts) - count_equal(actual, vocab.tokenizer.encode(texts))
    cell = f"{wrong} of {len(texts):,}"
    if wrong and vocab.tokenizer.reference == "tokenizer.json" and (folder / "tokenizer.model").exists():
        with open_vocab(folder, vocab.scratch, reference="tokenizer.model") as other:
            cell += f"; {len(texts) - count_equal(actual, other.tokenizer.encode(texts))} by tokenizer.model"
    return cell


def judge(folder, trusted, probes):
    """The cells after the name, and whether all is well."""
    files = FolderFiles(folder)
    with open_vocab(folder, folder, trusted) as plain, VocabRuntime(plain.options.threads) as runtime:
        roles = find_roles(files, plain.tokenizer, ChatTable(), InfillTable())
        options = replace(plain.options, chats=rendered_chats(plain.tokenizer, roles))
        vocab = replace(plain, roles=roles.tokens, options=options)
        metadata = vocab.choose(folder.name, embedding_rows(files), vocab_only=True).metadata
        size = runtime.load(vocab.write(metadata)).size
        added = [token.text for token in vocab.tokenizer.added_tokens if token.id < size]
        texts = [text for _, text in probes(0, added)]
        actual = runtime.tokenize([Case(text) for text in texts])
        wrong = wrong_probes(vocab, texts, actual, folder)
        # The gate has to explain each of these too, though the choice was made without them.
        rows = zip(texts, actual, vocab.tokenizer.encode(texts), strict=True)
        differing = tuple(text for text, ids, expected in rows if ids != expected)
        checks = replace(vocab, options=replace(options, corpus=differing)).check(metadata, roles)
        of_vocabulary = {name: check for name, check in checks.items() if CHECKS[name].stage == "vocabulary"}
        limits = ", ".join(f"`{name}`" for name in limits_of(of_vocabulary))
        known = list(known_ids(folder, vocab.tokenizer, runtime))
    model, pre = metadata[keys.MODEL].data, metadata[keys.PRE].data
    cells = (
        vocab.tokenizer.reference,
        f"`{model}`" + (f", `{pre}`" if pre != "default" else ""),
        wrong,
        limits,
        ", ".join(f"{right}/{count} of {label}" for label, right, count in known),
        " ".join(f"{name}: {check.summary}" for name, check in failures(checks).items()) or "passed",
    )
    return cells, not failures(checks) and all(right == count for _, right, count in known)


@click.command(help=__doc__)
@click.argument("tokenizers", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--probes", type=click.Path(exists=True), help="A module with probes(seed, added_tokens).")
@click.option("--hub/--no-hub", default=True, help="Also judge eight tokenizers from the Hub.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that a folder holds.")
def main(tokenizers, probes, hub, trust_remote_code):
    make_probes = runpy.run_path(probes)["probes"] if probes else own_probes
    folders = {
        path.name: path for path in sorted(tokenizers.iterdir()) if path.is_dir() and path.name[0] not in "._"
    }
    folders |= {repo.partition("/")[2]: hub_folder(repo, weights=False) for repo in HUB_MODELS if hub}
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    all_well = True
    for name, folder in folders.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                lent = copy_with_class(folder, Path(scratch, name))
                cells, well = judge(Path(scratch, name), lent or trust_remote_code, make_probes)
            except GgufpressError as error:
                cells, well = ("", "", "", "", "", error.cause), False
        print(f"| {' | '.join((name, *cells))} |", flush=True)
        all_well &= well
    sys.exit(0 if all_well else 1)


if __name__ == "__main__":
    main()
