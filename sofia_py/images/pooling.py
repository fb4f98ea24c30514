"""Spatial pyramid pooling: the mean or maximum of the codes in each region of several grids over an image.

The lines of all grids together divide an image into cells. Each code is accumulated only in its cell, regardless of
the number of grids, and the cells are combined into regions at the end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.features.encoders.signed import SoftThresholdEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.scaling import Whiten
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, Indices, IntMatrix, Ints, f32, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.linalg import multiply_panel
from sofia_py.runtime.jit.simd import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    add_scaled,
    allocate_padded_zeros,
    broadcast_like,
    load_panel,
    select_maxima,
    store_vector,
)


@dataclass(frozen=True)
class PoolingSettings:
    """The regions per side of each grid. Regions are numbered by grid, and within a grid in row-major order."""

    grids: tuple[int, ...] = (2,)
    use_max: bool = False

    @property
    def region_count(self) -> int:
        return sum(grid**2 for grid in self.grids)


class PoolAccumulator:
    """Running sums or maxima per cell. `positions` is the result of `PatchDescriptor.count_positions`."""

    def __init__(self, pooling: PoolingSettings, positions: tuple[int, int, int], width: int, split: bool) -> None:
        self.pooling, self.split, self.width = pooling, split, width
        self.image_count, y_count, x_count = positions
        self.y_axis, self.x_axis = _AxisCells(y_count, pooling.grids), _AxisCells(x_count, pooling.grids)
        self.values = self._allocate_pools(self.image_count * len(self.y_axis.sizes) * len(self.x_axis.sizes))

    def get_cell_indices(self, image: Ints, row: Ints, column: Ints) -> Ints:
        """Return the row index in `values` of each patch, shape (n,)."""
        cell_row = image * len(self.y_axis.sizes) + self.y_axis.cells[row]
        return cell_row * len(self.x_axis.sizes) + self.x_axis.cells[column]

    def add_codes(self, cells: Ints, codes: Matrix) -> None:
        """Accumulate `codes`, shape (n, k), into `cells`, shape (n,)."""
        use_max = self.pooling.use_max
        if not self.split:
            _pool_dense(as_dense(codes), cells, use_max, self.values)
        elif isinstance(codes, SparseMatrix):
            _pool_sparse(codes.indptr, codes.indices, codes.values, cells, use_max, self.values)
        else:
            _pool_split(codes, cells, use_max, self.values)

    def merge_from(self, other: PoolAccumulator) -> PoolAccumulator:
        """Accumulate the values of `other`, and return self."""
        (np.maximum if self.pooling.use_max else np.add)(self.values, other.values, out=self.values)
        return self

    def compute_features(self) -> FloatMatrix:
        """Return the features, shape (images, regions × width). A region that contains no patch gives zeros."""
        region_count, offset = self.pooling.region_count, 0
        pooled, sizes = self._allocate_pools(self.image_count * region_count), np.zeros(region_count, np.float32)
        for grid, rows, columns in zip(self.pooling.grids, self.y_axis.regions, self.x_axis.regions):
            regions = np.add.outer(offset + rows * grid, columns).ravel()
            batch_regions = np.add.outer(np.arange(self.image_count) * region_count, regions).ravel()
            _pool_dense(self.values, batch_regions, self.pooling.use_max, pooled)
            sizes += np.bincount(regions, np.outer(self.y_axis.sizes, self.x_axis.sizes).ravel(), region_count)
            offset += grid**2
        by_image = pooled.reshape(self.image_count, region_count, -1)
        by_image[:, sizes == 0] = 0
        if not self.pooling.use_max:
            by_image /= np.maximum(sizes, 1)[:, None]
        return pooled.reshape(self.image_count, -1)

    def _allocate_pools(self, rows: int) -> FloatMatrix:
        initial = -np.inf if self.pooling.use_max and not self.split else 0
        return np.full((rows, self.width), initial, np.float32)


class _AxisCells:
    def __init__(self, length: int, grids: tuple[int, ...]) -> None:
        regions = np.outer(grids, np.arange(length)) // length
        starts = np.diff(regions, prepend=-1).any(axis=0)
        self.cells: Ints = np.cumsum(starts) - 1  # The cell index of each position.
        self.sizes: Ints = np.bincount(self.cells)
        self.regions: IntMatrix = regions[:, starts]  # The region index of each cell, per grid.


@inline
def _combine_values(pool: float, code: float, use_max: bool) -> float:
    return max(pool, code) if use_max else pool + code


@kernel(fastmath=True)
def _pool_split(codes: FloatMatrix, cells: Ints, use_max: bool, pools: FloatMatrix) -> None:
    for i in range(len(codes)):
        row = codes[i]
        positive_pool, negative_pool = pools[cells[i]], pools[cells[i]][len(row) :]
        for j in range(len(row)):
            code = row[j]
            positive_pool[j] = _combine_values(positive_pool[j], max(code, f32(0)), use_max)
            negative_pool[j] = _combine_values(negative_pool[j], max(-code, f32(0)), use_max)


@kernel()
def _pool_dense(codes: FloatMatrix, cells: Ints, use_max: bool, pools: FloatMatrix) -> None:
    for i in range(len(codes)):
        row, pool = codes[i], pools[cells[i]]
        for j in range(len(row)):
            pool[j] = _combine_values(pool[j], row[j], use_max)


@kernel()
def _pool_sparse(
    indptr: Ints, indices: Indices, values: Floats, cells: Ints, use_max: bool, pools: FloatMatrix
) -> None:
    half = u64(pools.shape[1] // 2)
    for i in range(len(cells)):
        pool = pools[cells[i]]
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            j = u64(indices[entry]) + half * u64(values[entry] < 0)
            pool[j] = _combine_values(pool[j], abs(values[entry]), use_max)


@dataclass(frozen=True)
class FusedSoftThreshold:
    """Whitening, dot products, soft threshold and pooling in one pass, without a matrix of codes."""

    preprocessor: FeatureMap  # Applies the steps that cannot be folded into the atoms.
    mean: Floats
    panels: FloatMatrix  # Shape (panels × width, PANEL_COLUMNS): each panel is a transposed block of atoms.
    alpha: float
    k: int

    @staticmethod
    def from_feature_map(feature_map: FeatureMap) -> FusedSoftThreshold | None:
        """Return the fused form of `feature_map`, or None unless it is a sign-split, unpruned, fixed soft threshold."""
        encoder, dictionary, steps = feature_map.encoder, feature_map.dictionary, feature_map.steps
        if dictionary is None or not isinstance(encoder, SoftThresholdEncoder) or not feature_map.splits_by_sign:
            return None
        if encoder.nonzeros or feature_map.is_pruned:
            return None
        atoms, (k, width) = dictionary.atoms, dictionary.vectors.shape
        mean = np.zeros(width, np.float32)
        if steps and isinstance(whiten := steps[-1], Whiten):
            atoms, mean, steps = atoms.astype(np.float64) @ whiten.matrix.T, whiten.mean, steps[:-1]
        groups = np.pad(atoms, ((0, -k % PANEL_COLUMNS), (0, 0))).reshape(-1, PANEL_COLUMNS, width)
        panels = allocate_padded_zeros((groups.size,))[: groups.size].reshape(-1, PANEL_COLUMNS)
        panels[:] = groups.transpose(0, 2, 1).reshape(-1, PANEL_COLUMNS)
        return FusedSoftThreshold(replace(feature_map, steps=steps), mean, panels, min(encoder.alpha, 1e38), k)

    def encode_and_pool(self, tiles: Iterable[tuple[Ints, Tile]], cell_count: int, use_max: bool) -> FloatMatrix:
        """Return pooled codes, shape (cell_count, 2k), from tiles of patches paired with their cell indices."""
        pools = np.zeros((len(self.panels) // len(self.mean), cell_count * 2 * PANEL_COLUMNS), np.float32)
        products = allocate_padded_zeros((4 * PANEL_ROWS, PANEL_COLUMNS))
        for cells, tile in tiles:
            patches = as_dense(self.preprocessor.apply_steps(tile).matrix) - self.mean
            _encode_and_pool(patches, self.panels, self.alpha, cells, use_max, products, pools)
        halves = pools.reshape(len(pools), -1, PANEL_COLUMNS).transpose(1, 0, 2).reshape(-1, len(pools) * PANEL_COLUMNS)
        return np.ascontiguousarray(halves[:, : self.k]).reshape(cell_count, -1)


@kernel(fastmath=True)
def _encode_and_pool(
    patches: FloatMatrix,
    panels: FloatMatrix,
    alpha: float,
    cells: Ints,
    use_max: bool,
    products: FloatMatrix,
    pools: FloatMatrix,
) -> None:
    """Process one panel at a time, so that it stays in the L1 cache with the scratch buffer `products`."""
    for panel_index in range(len(pools)):
        panel, pool = panels[panel_index * patches.shape[1] :], pools[panel_index]
        for start in range(0, len(patches), len(products)):
            rows = patches[start : start + len(products)]
            multiply_panel(rows, panel, 0, products, 0, False)
            for i in range(len(rows)):
                _threshold_and_pool(pool, cells[start + i], load_panel(products[i], 0), alpha, use_max)


@inline
def _threshold_and_pool(pool: Floats, cell: int, products: Floats, alpha: float, use_max: bool) -> None:
    for half in range(2):
        shifted = add_scaled(broadcast_like(products, -alpha), products, 1 - 2 * half)
        codes = select_maxima(shifted, broadcast_like(products, 0))
        offset = (2 * cell + half) * PANEL_COLUMNS
        pooled = load_panel(pool, offset)
        store_vector(pool, offset, select_maxima(pooled, codes) if use_max else add_scaled(pooled, codes, 1))
