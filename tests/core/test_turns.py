import pytest

from ggufpress.core.turns import run_in_turns, shared


def test_each_weight_and_each_expert_is_read_once_for_all_inputs():
    reads, seen = [], {}

    def take(name, *expert):
        return shared(name, lambda: reads.append((name, *expert)) or (name, *expert), *expert)

    def run(experts):
        seen[experts] = [
            take("first"),
            *(take(name, n) for n in experts for name in ("up", "down")),
            take("last"),
        ]

    run_in_turns([lambda: run((1, 3)), lambda: run((0, 3)), lambda: run(())])
    assert len(reads) == len(set(reads)) == 8
    assert seen[0, 3] == [("first",), ("up", 0), ("down", 0), ("up", 3), ("down", 3), ("last",)]


def test_a_failure_in_one_input_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_in_turns([lambda: shared("a", int), lambda: 1 / shared("a", int)])
