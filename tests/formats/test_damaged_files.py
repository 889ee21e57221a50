"""Whatever is done to a file's bytes, our parsers read it or refuse it with a message."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.parsers import PARSERS, parses

PATCHES = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8) | st.just(b"\xff" * 8)), max_size=3
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    path = tmp_path / "file"
    seeds = PARSERS[name][0](path)
    assert all(parses(name, seed, path) for seed in seeds)
    outcomes = set()

    @settings(max_examples=300)
    @given(st.sampled_from(seeds), PATCHES)
    def damage(data, patches):
        for share, length, patch in patches:
            at = int(share * len(data))
            data = data[:at] + patch + data[at + length :]
        outcomes.add(parses(name, data, path))

    damage()
    assert outcomes == {True, False}
