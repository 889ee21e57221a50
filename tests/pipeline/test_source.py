import pytest

from ggufpress.pipeline.gate_settings import corpus_texts

CLEAN = "Un café.\n  Second line.\n\n日本語\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n\n", "\n \n\n").rstrip(),
        f"\n{CLEAN}\n\n",
    ],
)
def test_a_corpus_as_people_save_it_gives_its_lines_and_paragraphs(tmp_path, saved):
    (tmp_path / "corpus.txt").write_bytes(saved.encode())
    texts = corpus_texts(tmp_path / "corpus.txt")
    assert texts == ("Un café.", "  Second line.", "日本語", "Un café.\n  Second line.")
