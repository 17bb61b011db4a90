"""Choosing the seeds on which rows with different seeds are compared."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, product

type SeedSet = frozenset[int]


def choose_shared_seeds(user_rows: Sequence[SeedSet], baseline_rows: Sequence[SeedSet] = ()) -> SeedSet:
    """The seeds that the most rows have, provided that they are more than half of the most that two rows share.

    An unfinished row therefore does not reduce the others to its few seeds. `baseline_rows` count only if no two of
    `user_rows` share a seed. The result is empty if several `user_rows` share no seed with any row.
    """
    row_counts = Counter(user_rows)
    candidates = {first & second for first, second in combinations(row_counts, 2)}
    candidates |= {seeds for seeds, count in row_counts.items() if count > 1}
    if not any(candidates):
        candidates = {first & second for first, second in product(row_counts, set(baseline_rows))}
        row_counts.update(baseline_rows)
    if not any(candidates):
        return user_rows[0] if len(user_rows) == 1 else frozenset()
    max_size = max(map(len, candidates))
    candidates.add(frozenset.intersection(*(seeds for seeds in candidates if 2 * len(seeds) > max_size)))

    def get_sort_key(seeds: SeedSet) -> tuple[int, int, list[int]]:
        return -sum(count for row, count in row_counts.items() if seeds <= row), -len(seeds), sorted(seeds)

    return min((seeds for seeds in candidates if 2 * len(seeds) > max_size), key=get_sort_key)
