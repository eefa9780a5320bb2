import itertools
import random

from proctor_mocks.bipartite import find_maximum_matching


def test_maximum_matching_agrees_with_brute_force():
    rng = random.Random(0)
    for _ in range(300):
        candidates = [rng.sample(range(5), rng.randint(0, 3)) for _ in range(rng.randint(0, 5))]
        maximum_size = max(
            sum(candidate in row for candidate, row in zip(permutation, candidates, strict=False))
            for permutation in itertools.permutations(range(5))
        )
        assignment = find_maximum_matching(candidates)
        assert len(assignment) == len(set(assignment.values())) == maximum_size
        assert all(candidate in candidates[entry] for entry, candidate in assignment.items())
