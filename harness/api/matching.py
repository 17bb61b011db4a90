"""The one-to-one matching of outputs to classes, by which clusters are scored."""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import min_weight_full_bipartite_matching


def match_clusters(confusion: np.ndarray) -> np.ndarray:
    """Each column's row, or −1, under the one-to-one matching with the largest total. Makes no dense copy."""
    rows, columns = np.nonzero(confusion)
    matching = np.full(confusion.shape[1], -1)
    if len(rows) == 0:
        return matching
    # Every weight is raised by 1, and each class has an extra output of weight 1, so that a full matching exists.
    weights = sparse.coo_array((confusion[rows, columns] + 1, (rows, columns)), confusion.shape)
    graph = sparse.hstack([weights, sparse.eye_array(len(confusion))], format="csr")
    rows, columns = min_weight_full_bipartite_matching(graph, maximize=True)
    is_output = columns < confusion.shape[1]
    matching[columns[is_output]] = rows[is_output]
    return matching
