"""The mapping case with scikit-learn and readsparse, in float32 chunks. Usage: CENTRES ROWS OUT"""

import sys

import numpy as np
import readsparse
from scipy.sparse import csr_matrix
from sklearn.metrics.pairwise import rbf_kernel

centres = np.loadtxt(sys.argv[1], np.float32)[:, 1:]
data = readsparse.read_sparse(sys.argv[2], use_double=False)
rows, labels = data["X"].toarray(), data["y"]
for start in range(0, len(rows), 2000):
    features = rbf_kernel(rows[start : start + 2000], centres, gamma=0.5)
    features *= features >= 0.01
    readsparse.write_sparse(
        sys.argv[3],
        csr_matrix(features),
        labels[start : start + 2000],
        integer_labels=False,
        sort_indices=False,
        decimal_places=6,
        append=start > 0,
    )
