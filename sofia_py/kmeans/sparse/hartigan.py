"""Hartigan's method on sparse rows: each row in turn moves to the cluster that lowers the objective most.

Lloyd steps fail on text, where rows are nearly orthogonal: the largest cluster has the mean of smallest norm, so it
is nearest to every row. Hartigan's rule accounts for the row's own contribution to a mean, and has no such bias.

Threads score a block of rows against frozen sums. One thread then applies the moves in order, and scores a row again if
an earlier move has changed one of its two clusters. So every move gains, and the thread count changes no result.
"""

from functools import cached_property
from typing import Any

import numpy as np

from sofia_py.features.distances.search import find_nearest_in_row
from sofia_py.features.distances.sparse import IN_POSTINGS, InvertedIndex, multiply_row_by_index
from sofia_py.kmeans.centres import compute_hartigan_cost
from sofia_py.rows.matrix import SparseMatrix, compute_squared_norms, sum_squares
from sofia_py.runtime.jit.array_types import (
    Array,
    Bytes,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    Ints,
    f32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import prefetch
from sofia_py.runtime.jit.simd import allocate_padded_zeros
from sofia_py.runtime.threads import get_thread_count, map_in_order

BEST_CLUSTER = -1  # As a target, it selects the cluster with the lowest cost.
_PREFETCH_DISTANCE = 4  # In rows. It covers about the memory latency.
_MIN_REMAINING_FRACTION = 1e-6  # A move must leave this fraction of the cluster's weight, as sums are float32.
_OPERATIONS_PER_CALL = 1e9  # Multiplications between checks for Ctrl-C.
# A block is sized so that its moves number this fraction of the clusters. Few rows then need a second scoring.
_CHANGED_FRACTION, _MAX_BLOCK_ROWS = 0.2, 4096
_MIN_TASK_OPERATIONS = 1.5e6  # Fewer multiplications do not justify a task on another thread.
_WEIGHT, _SQUARED_NORM, _COUNT = range(3)  # Rows of `totals`: cluster weight, squared norm of the sum, row count.


class SparsePartition:
    """`rows[row_indices]` in k initially empty clusters. `weights` and `labels` are aligned with `row_indices`."""

    def __init__(self, rows: SparseMatrix, row_indices: Ints, weights: Doubles, k: int, spherical: bool) -> None:
        self.rows, self.row_indices, self.k, self.spherical = rows, row_indices, k, spherical
        self.weights = weights / weights.sum()  # Normalised, so that sums of rows cannot overflow.
        self.mean_squared_norm = float(self.weights @ compute_squared_norms(rows)[row_indices])
        self.index = InvertedIndex.from_rows(rows, row_indices, self.weights, np.full(len(row_indices), k), k)
        self.totals, self.cost_terms = np.zeros((3, k + 1)), np.ones((3, k + 1), np.float32)
        # For each row: the best other cluster, and the squared distance to it minus that to the row's cluster.
        self.second_nearest, self.margins = np.zeros(len(row_indices), np.int64), np.zeros(len(row_indices), np.float32)
        self.scratch = *self.index.allocate_scratch(rows), np.empty(k, np.float32)
        self.row_operations = k * (1 + len(rows.values) / len(rows))

    @property
    def labels(self) -> Ints:
        return self.index.labels.astype(np.int64)

    @property
    def objective(self) -> float:
        """The mean squared distance. Requires that no cluster is empty."""
        return self._compute_objective(self.totals[_WEIGHT, :-1], self.totals[_SQUARED_NORM, :-1].clip(0))

    @cached_property
    def variance(self) -> float:
        """The objective for k = 1, ignoring rare columns, which add little. Requires that all rows are assigned."""
        total = self.index.table[:, : self.k] @ np.ones(self.k, np.float32)
        return self._compute_objective(np.ones(1), np.square(total, dtype=np.float64).sum(keepdims=True))

    def _compute_objective(self, sizes: Doubles, squared_norms: Doubles) -> float:
        if self.spherical:
            return max(self.mean_squared_norm + 1 - 2 * np.sqrt(squared_norms).sum(), 0.0)
        return max(self.mean_squared_norm - (squared_norms / sizes).sum(), 0.0)

    def move_rows(self, members: Ints, targets: Ints | int = BEST_CLUSTER) -> None:
        """Move `members` (indices into `row_indices`) to `targets`, in order. Target k unassigns a row."""
        rows, is_scored = self.rows, np.ndim(targets) == 0 and targets == BEST_CLUSTER
        targets, start = np.full(len(members), targets), 0
        data = rows.indptr, rows.indices, rows.values, self.row_indices, self.weights, self.spherical
        state = *self.index, self.totals, self.cost_terms, self.second_nearest, self.margins
        max_rows, move_fraction = 1 + int(_OPERATIONS_PER_CALL / self.row_operations), 1.0
        while start < len(members):
            block_rows = min(int(_CHANGED_FRACTION * self.k / move_fraction), _MAX_BLOCK_ROWS, max_rows)
            is_parallel = is_scored and block_rows * self.row_operations >= 2 * _MIN_TASK_OPERATIONS
            block = slice(start, start + (block_rows if is_parallel else min(_MAX_BLOCK_ROWS, max_rows)))
            products = np.empty((len(members[block]) * is_parallel, 2), np.float32)
            if is_parallel:
                self._score_block(data, state, members[block], targets[block], products)
            is_changed = np.zeros(self.k + 1, np.uint8)
            moves = members[block], targets[block], products, is_changed
            move_count = _move_rows(*data, *moves, *state, *self.scratch)
            start, move_fraction = block.stop, (move_count + 1) / len(members[block])

    def _score_block(
        self, data: tuple[Any, ...], state: tuple[Any, ...], members: Ints, targets: Ints, products: FloatMatrix
    ) -> None:
        """Fill `targets`, and `products` with each row's products with the sums of its cluster and of its target."""
        # Only the division among threads depends on their number, and rows are scored independently.
        task_count = min(get_thread_count(), 1 + int(len(members) * self.row_operations / _MIN_TASK_OPERATIONS))
        task_rows = -(-len(members) // task_count)

        def score_chunk(start: int) -> None:
            outputs = (array[start : start + task_rows] for array in (members, targets, products))
            scratch = allocate_padded_zeros(self.scratch[0].shape), *map(np.empty_like, self.scratch[1:])
            arguments: tuple[Any, ...] = *data, *outputs, *state, *scratch
            _score_rows(*arguments)

        list(map_in_order(score_chunk, range(0, len(members), task_rows)))


@kernel(fastmath=True)
def _score_rows(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    weights: Doubles,
    spherical: bool,
    members: Ints,
    targets: Ints,
    pair_products: FloatMatrix,
    slots: Indices,
    table: FloatMatrix,
    offsets: Ints,
    posting_rows: Indices,
    postings: Floats,
    labels: Indices,
    totals: DoubleMatrix,
    terms: FloatMatrix,
    second_nearest: Ints,
    margins: Floats,
    products: Floats,
    table_rows: Indices,
    factors: Floats,
    costs: Floats,
) -> None:
    index, scratch = (slots, table, offsets, posting_rows, postings, labels), (products, table_rows, factors)
    for i, member in enumerate(members):
        _prefetch_row((indptr, indices, values), row_indices, members, i + _PREFETCH_DISTANCE)
        start, stop = indptr[row_indices[member]], indptr[row_indices[member] + 1]
        multiply_row_by_index(indices[start:stop], values[start:stop], index, scratch)
        row, old = (member, sum_squares(values[start:stop]), weights[member]), labels[member] + 0
        targets[i] = _choose_cluster(row, old, spherical, products, (totals, terms), (second_nearest, margins), costs)
        pair_products[i, 0], pair_products[i, 1] = products[old], products[targets[i]]


@kernel(fastmath=True)
def _move_rows(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    weights: Doubles,
    spherical: bool,
    members: Ints,
    targets: Ints,
    pair_products: FloatMatrix,
    is_changed: Bytes,
    slots: Indices,
    table: FloatMatrix,
    offsets: Ints,
    posting_rows: Indices,
    postings: Floats,
    labels: Indices,
    totals: DoubleMatrix,
    terms: FloatMatrix,
    second_nearest: Ints,
    margins: Floats,
    products: Floats,
    table_rows: Indices,
    factors: Floats,
    costs: Floats,
) -> int:
    """Return the number of moves. `pair_products` is from `_score_rows`, or is empty if the rows are not yet scored."""
    index, scratch = (slots, table, offsets, posting_rows, postings, labels), (products, table_rows, factors)
    k, is_scored, move_count = len(costs), len(pair_products) > 0, 0
    for i, member in enumerate(members):
        old, new = labels[member] + 0, targets[i]
        if new == old:
            continue
        _prefetch_row((indptr, indices, values), row_indices, members, i + _PREFETCH_DISTANCE)
        start, stop = indptr[row_indices[member]], indptr[row_indices[member] + 1]
        squared_norm, weight = sum_squares(values[start:stop]), weights[member]
        if is_scored and not is_changed[new] and (old == k or not is_changed[old]):
            products[old], products[new] = pair_products[i, 0], pair_products[i, 1]
        elif is_scored or new == BEST_CLUSTER:
            multiply_row_by_index(indices[start:stop], values[start:stop], index, scratch)
            row = member, squared_norm, weight
            new = _choose_cluster(row, old, spherical, products, (totals, terms), (second_nearest, margins), costs)
        else:
            products[old], products[new] = _multiply_by_pair(indices[start:stop], values[start:stop], index, old, new)
        if new != old:
            labels[member], move_count = new, move_count + 1
            is_changed[old] = is_changed[new] = 1
            _update_totals(-weight, squared_norm, products[old], old, totals, terms)
            _update_totals(weight, squared_norm, products[new], new, totals, terms)
            frequent_count = u64(0)
            for entry in range(u64(start), u64(stop)):  # A branch here would be mispredicted.
                table_rows[frequent_count], factors[frequent_count] = slots[indices[entry]], values[entry]
                frequent_count += u64(slots[indices[entry]] != IN_POSTINGS)
            for cluster, change in (old, -weight), (new, weight):
                for entry in range(frequent_count * u64(cluster < k)):  # Nothing reads the sum of the unassigned rows.
                    table[table_rows[entry], u64(cluster)] += f32(change) * factors[entry]
    return move_count


@inline
def _multiply_by_pair(
    indices: Indices, values: Floats, index: tuple[Array, ...], first: int, second: int
) -> tuple[float, float]:
    """Return a row's dot products with the sums of two clusters."""
    slots, table, offsets, posting_rows, postings, labels = index
    first_product = second_product = f32(0)
    for entry in range(u64(len(indices))):
        column, value = u64(indices[entry]), values[entry]
        if slots[column] != IN_POSTINGS:
            first_product += value * table[slots[column], first]
            second_product += value * table[slots[column], second]
        for posting in range(u64(offsets[column]), u64(offsets[column + u64(1)])):
            label = labels[posting_rows[posting]]
            first_product += value * postings[posting] * f32(label == first)
            second_product += value * postings[posting] * f32(label == second)
    return first_product, second_product


@inline
def _prefetch_row(rows: tuple[Ints, Indices, Floats], row_indices: Ints, members: Ints, position: int) -> None:
    indptr, indices, values = rows
    if position < len(members):
        row = row_indices[members[position]]
        for entry in range(indptr[row], indptr[row + 1], 16):
            prefetch(indices, entry)
            prefetch(values, entry)


@inline
def _choose_cluster(
    row: tuple[int, float, float],
    old: int,
    spherical: bool,
    products: Floats,
    clusters: tuple[DoubleMatrix, FloatMatrix],
    outputs: tuple[Ints, Floats],
    costs: Floats,
) -> int:
    """Return the best cluster for `row` (member index, squared norm, weight), and record its margin in `outputs`."""
    member, squared_norm, weight = row
    totals, terms = clusters
    second_nearest, margins = outputs
    if spherical:  # LLVM vectorises the loop only if this branch is outside it.
        _compute_move_costs(f32(squared_norm), f32(weight), products, terms, costs, True)
    else:
        _compute_move_costs(f32(squared_norm), f32(weight), products, terms, costs, False)
    if old < len(costs):
        costs[old] = f32(3e38)
    new, cost = find_nearest_in_row(costs)
    if old == len(costs):
        return new
    distance = _compute_distance(f32(squared_norm), products, terms, old)
    second_nearest[member] = new
    margins[member] = _compute_distance(f32(squared_norm), products, terms, new) - distance
    size, is_singleton = totals[_WEIGHT, old], totals[_COUNT, old] == 1
    if is_singleton or size - weight <= _MIN_REMAINING_FRACTION * size:
        return old
    if cost >= compute_hartigan_cost(distance, size, terms[2, old], -weight, spherical):
        return old
    second_nearest[member], margins[member] = old, abs(margins[member])
    return new


@inline
def _compute_distance(squared_norm: float, products: Floats, terms: FloatMatrix, j: int) -> float:
    """Return the squared distance from a row to the mean of cluster `j`."""
    return abs(squared_norm + (terms[2, j] - terms[1, j] * products[j]))


@inline
def _compute_move_costs(
    squared_norm: float, weight: float, products: Floats, terms: FloatMatrix, costs: Floats, spherical: bool
) -> None:
    for j in range(u64(len(costs))):
        distance = _compute_distance(squared_norm, products, terms, j)
        costs[j] = compute_hartigan_cost(distance, terms[0, j], terms[2, j], weight, spherical)


@inline
def _update_totals(
    weight: float, squared_norm: float, product: float, j: int, totals: DoubleMatrix, terms: FloatMatrix
) -> None:
    """Add a row to the totals of cluster `j`, or remove it if `weight` is negative."""
    totals[_WEIGHT, j] += weight
    totals[_SQUARED_NORM, j] += weight * (2 * product + weight * squared_norm)
    totals[_COUNT, j] += 1 if weight > 0 else -1
    if totals[_COUNT, j] == 0:
        totals[_WEIGHT, j] = totals[_SQUARED_NORM, j] = 0
    # The terms are the weight, 2 / weight and the mean's squared norm, in float32 for the vectorised loop.
    size = max(totals[_WEIGHT, j], 1e-30)
    terms[0, j], terms[1, j], terms[2, j] = size, 2 / size, max(totals[_SQUARED_NORM, j], 0) / size / size
