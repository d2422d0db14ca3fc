from hypothesis import given
from hypothesis import strategies as st

from covey.model.prefix_tree import build_tree

runs = st.lists(st.sampled_from([(0,), (1,), (2,) * 5, (0, 1) * 6]), min_size=1, max_size=5)
sequences = st.lists(runs.map(lambda parts: sum(parts, ())), min_size=1, max_size=12)


@given(sequences)
def test_each_token_sees_exactly_what_precedes_it_in_its_sequence(sequences):
    tree = build_tree(sequences)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[place] for place in path) == sequence
        assert [tree.positions[place] for place in path] == list(range(len(sequence)))
        for depth, place in enumerate(path):
            visible = [
                k for s in tree.segments if s.start <= place < s.end for k in range(s.start, s.stop) if k <= place
            ]
            assert visible == path[: depth + 1]
