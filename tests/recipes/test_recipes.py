import pytest

from ggufpress.core.errors import UsageError
from ggufpress.recipes.catalogue import SHIPPED, find_source, parse_model_id
from ggufpress.recipes.reader import read_recipe

CLEAN = 'source = "owner/model"\nquants = ["Q8_0", "Q4_K_M"]\nsplit_size = "40G"\n'


def read(tmp_path, data):
    path = tmp_path / "r.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return find_source(str(path)).recipe


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_waives_nothing(path):
    recipe = read_recipe(path)
    assert not recipe.waivers


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        "\r\n\r\n" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("Q8_0", " q8_0").replace('"Q4_K_M"', '"q4_k", "Q4_K_M"'),
        CLEAN.replace("owner/model", "https://huggingface.co/owner/model/"),
        CLEAN.replace("40G", "40 gb"),
    ],
)
def test_a_recipe_as_people_save_it_equals_a_clean_one(tmp_path, saved):
    recipe = read(tmp_path, saved)
    assert (recipe.source, recipe.quant_names(), recipe.split_size) == (
        "owner/model",
        ("Q8_0", "Q4_K_M"),
        40 * 10**9,
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('source = "a/b"\nquant = ["Q8_0"]', "quant is not a known key. Did you mean quants?"),
        (
            'source = "a/b"\n[tokenizer]\nad_bos = true',
            "tokenizer.ad_bos is not a known key. Did you mean add_bos?",
        ),
        ('source = "a/b"\n[mixes.X]\nbase = "Q8_0"\ntyps = {}', "Did you mean types?"),
        ('source = "a/b"\n[card]\nquants = ["Q8_0"]', "Move it above the first [table]"),
        ('source = "a/b"\nquants = ["Q4KM"]', "Did you mean Q4_K_M?"),
        ('source = "a/b"\nquants = "Q8_0"', "a list in [brackets]"),
        ('source = "a/b"\nquants = []', "quants"),
        ('quants = ["Q8_0"]', "source is missing"),
        ("source = “a/b”", "straight quotes"),
        ('source = "a/b"\n[waivers]\nchat = " "', "waivers.chat"),
        ('source = "a/b"\n[metadata]\n"llama.rope.freq_base" = "1"', "cannot be set"),
        ('source = "a/b"\n[mixes."Q4 XL"]\nbase = "Q4_K_M"', "letters, digits"),
        ('[[watch]]\nauthor = "a"\npattern = "*"', "{name}"),
        ('source = "no such folder"', "neither a folder, a GGUF file nor a Hub id"),
        ('source = "a/b"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_wrong_recipe_is_named_with_its_cause(tmp_path, text, said):
    with pytest.raises(UsageError, match=r"r\.toml") as error:
        read(tmp_path, text)
    assert said in str(error.value)


def test_paths_start_at_the_recipe_and_a_users_recipe_hides_a_shipped_one(tmp_path):
    (tmp_path / "mine" / "my model").mkdir(parents=True)
    (tmp_path / "mine" / "gpt2.toml").write_text('source = "my model"\n[imatrix]\ncalibration = "text.txt"')
    found = find_source("GPT2", tmp_path / "mine")
    assert found.folder == tmp_path / "mine" / "my model"
    assert found.recipe.imatrix.calibration == tmp_path / "mine" / "text.txt"


def test_a_mistyped_name_suggests_the_nearest():
    with pytest.raises(UsageError, match="Did you mean smollm2-135m-instruct"):
        find_source("smolm2-135m-instruct")


def test_a_name_that_is_a_recipe_and_a_checkpoint_here_is_not_guessed(tmp_path, monkeypatch):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="both a recipe and a folder"):
        find_source("gpt2")
    assert find_source("./gpt2").folder == tmp_path / "gpt2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", ("a/b", None)),
        ("hf://a/b", ("a/b", None)),
        ("hf://models/a/b", ("a/b", None)),
        ("hf://a/b@v1", ("a/b", "v1")),
        ("hf://a/b@feature/x", ("a/b", "feature/x")),
        (" https://www.huggingface.co/a/b/ ", ("a/b", None)),
        ("https://huggingface.co/a/b?library=transformers", ("a/b", None)),
        ("huggingface.co/a/b.git", ("a/b", None)),
        ("https://hf.co/a/b/tree/refs%2Fpr%2F3", ("a/b", "refs/pr/3")),
        ("https://huggingface.co/a/b/commit/0a1b", ("a/b", "0a1b")),
        ("https://huggingface.co/a/b/blob/main/config.json", ("a/b", "main")),
        ("hf://a", (None, None)),
        ("hf://a/b/c", (None, None)),
        ("hf://datasets/a/b", (None, None)),
        ("../b", (None, None)),
        ("https://huggingface.co.example/a/b", (None, None)),
    ],
)
def test_model_ids_as_people_write_them(text, expected):
    assert parse_model_id(text) == expected
