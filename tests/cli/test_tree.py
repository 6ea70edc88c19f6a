"""The folding of names."""

import random

from fetchd.cli.tree import tree_rows


def lines(kinds):
    return [("  " * row.depth + row.label, len(row.names)) for row in tree_rows(kinds)]


def test_layers_that_are_alike_fold_at_every_level():
    ends = ["norm", *(f"experts.{number}.w" for number in range(8))]
    names = [f"model.layers.{layer}.{end}" for layer in sorted(map(str, range(32))) for end in ends]
    assert lines(dict.fromkeys([*names, "head"], 1)) == [
        ("model.layers.{0..31}.", 0),
        ("  norm", 32),
        ("  experts.{0..7}.w", 256),
        ("head", 1),
    ]


def test_a_fold_hides_no_gap_and_no_odd_layer():
    kinds = {f"h.{layer}.w": layer == 2 for layer in (0, 1, 2, 3, 5, 6)} | {"h.6.b": False}
    assert lines(kinds) == [
        ("h.", 0),
        ("  {0..1,3,5}.w", 4),
        ("  2.w", 1),
        ("  6.", 0),
        ("    w", 1),
        ("    b", 1),
    ]


def test_numbers_inside_a_word_and_with_zeros():
    names = [f"block{a}_conv{b}/k" for a in (1, 2) for b in (1, 2, 3)] + ["t008", "t009", "t010"]
    assert lines(dict.fromkeys(names)) == [("block{1..2}_conv{1..3}/k", 6), ("t{008..010}", 3)]


def test_any_names_are_each_in_one_row_of_their_kind():
    rng, pieces = random.Random(0), [".", ".", "/", "0", "1", "01", "a", "{0..1}", "\n"]
    for _ in range(200):
        names = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(40)]
        kinds = {name: rng.randrange(2) for name in [*names, "." * 5000, "9" * 5000]}
        rows = list(tree_rows(kinds))
        assert sorted(name for row in rows for name in row.names) == sorted(kinds)
        assert all(len({kinds[name] for name in row.names}) <= 1 for row in rows)
