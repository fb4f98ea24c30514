"""Cluster profiles: each cluster's size, spread and nearest rows, and its centre in the units of the input.

With atoms instead of centres, a row belongs to the atom whose line through the origin is nearest to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.scaling import Standardize, Whiten
from sofia_py.features.steps.tabular import AppendText, OneHot
from sofia_py.io.source import Source
from sofia_py.model.model import StoredModel
from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import IdSet
from sofia_py.rows.matrix import as_dense, as_sparse, select_dense_columns
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, Floats, Indices, Ints
from sofia_py.runtime.memory import reserve_job_memory, reserve_memory

_TOP_COLUMN_COUNT, _TOP_WORD_COUNT = 8, 10
_ROUNDING_TOLERANCE = 1e-6  # Inverting a column's scaling turns a 0 into about this fraction of its mean.
_MAX_TEXT_LENGTH = 200
_COLUMN_NAME_BYTES = 80  # A description stores the name of every column.


class ExampleRow(NamedTuple):
    distance: float
    file: str
    line: int
    label: bytes
    comment: bytes  # For a table, the row's id.
    text: str  # For a table, the start of the row's free text.

    @property
    def display_name(self) -> str:
        """The id and text of the row, or else its file and line, for a table cell."""
        return ": ".join(filter(None, [self.comment.decode(errors="replace"), self.text])) or f"{self.file}:{self.line}"


@dataclass
class ClusterProfiles:
    sizes: Doubles  # Row count or total weight per cluster.
    squared_distance_sums: Doubles  # Weighted, per cluster.
    nearest_rows: list[list[ExampleRow]]  # Nearest first; ties go to the earlier row.
    unseen_ids: IdSet = field(default_factory=IdSet)

    @property
    def rms_distances(self) -> Doubles:
        """The root mean squared distance in each cluster, shape (k,)."""
        return np.sqrt(self.squared_distance_sums / np.where(self.sizes > 0, self.sizes, 1))


class _AssignedRows(NamedTuple):
    rows: Rows
    clusters: Ints
    squared_distances: Floats
    unseen_ids: Indices


def compute_cluster_profiles(model: StoredModel, source: Source, example_count: int) -> ClusterProfiles:
    """Return the size, the spread and the `example_count` nearest rows of each cluster, in one pass over `source`."""
    k = len(model.get_single_dictionary())
    profiles = ClusterProfiles(np.zeros(k), np.zeros(k), [[] for _ in range(k)])
    thresholds = np.full(k, np.inf)  # A row must be nearer than this to become an example.
    for rows, clusters, squared_distances, unseen_ids in source.map_batches(
        partial(_assign_rows, model), model.batch_rows
    ):
        weighted_distances = squared_distances if rows.weights is None else squared_distances * rows.weights
        profiles.sizes += np.bincount(clusters, rows.weights, k)
        profiles.squared_distance_sums += np.bincount(clusters, weighted_distances, k)
        profiles.unseen_ids.add_ids(unseen_ids)
        distances = np.sqrt(squared_distances)
        if rows.documents:  # A row with no text is near every centre, but typical of none.
            distances[rows.documents.lengths == 0] = np.inf
        if rows.weights is not None:
            distances[rows.weights == 0] = np.inf
        candidates = np.flatnonzero(distances < thresholds[clusters])
        for row in candidates[np.argsort(distances[candidates], kind="stable")]:
            cluster, distance = clusters[row], float(distances[row])
            if distance < thresholds[cluster]:
                examples = profiles.nearest_rows[cluster]
                examples.append(_create_example(model, rows, row, distance))
                examples[:] = sorted(examples, key=lambda example: example.distance)[:example_count]
                thresholds[cluster] = examples[-1].distance if len(examples) == example_count else np.inf
    return profiles


def _create_example(model: StoredModel, rows: Rows, row: int, distance: float) -> ExampleRow:
    file = rows.file_names[rows.positions[row] >> FILE_INDEX_SHIFT]
    class_name = model.columns.class_names.get(rows.labels[row])
    label = rows.get_label_text(row) if class_name is None else class_name.encode()
    text_columns = rows.documents.columns if rows.documents else ()
    cells = (column.get_bytes(row).decode(errors="replace") for column in text_columns)
    text = " ".join(" | ".join(filter(None, cells)).split())
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[:_MAX_TEXT_LENGTH] + "…"
    return ExampleRow(distance, file, rows.line_numbers[row], label, rows.get_comment(row), text)


def _assign_rows(model: StoredModel, rows: Rows) -> _AssignedRows:
    dictionary, tile = model.get_single_dictionary(), model.columns.build_tile(rows)
    reserve_job_memory("a batch of rows", 12 * model.batch_rows * model.working_width)
    name_bytes = _COLUMN_NAME_BYTES * dictionary.vectors.shape[1]
    reserve_memory("the model", dictionary.estimate_layout_bytes(is_sparse=False) + name_bytes)
    find_nearest = Dictionary.find_nearest if dictionary.method == "kmeans" else _find_nearest_atoms
    return _AssignedRows(rows, *find_nearest(dictionary, model.maps[0].apply_steps(tile)), tile.unseen_ids)


def _find_nearest_atoms(dictionary: Dictionary, tile: Tile) -> tuple[Ints, Floats]:
    products = np.abs(dictionary.compute_products(tile))
    return products.argmax(axis=1), np.maximum(tile.compute_squared_norms() - products.max(axis=1) ** 2, 0)


@dataclass(frozen=True)
class UnscaledCentres:
    """Cluster centres in the units of the input columns."""

    model: StoredModel
    values: DoubleMatrix  # Shape (k, width). A category's column holds its fraction of the cluster's rows.
    overall_means: Doubles
    squared_deviations: DoubleMatrix  # From the overall mean, in preprocessed units.
    column_offsets: Ints  # Input column j spans `column_offsets[j]` to `column_offsets[j + 1]` of `values`.

    @staticmethod
    def from_model(model: StoredModel, sizes: Doubles) -> UnscaledCentres:
        """Return the centres of `model` with its scaling inverted. `sizes` weights them in the overall mean."""
        vectors = model.get_single_dictionary().vectors
        non_text_columns = np.arange(vectors.shape[1] - len(_get_vocabulary_words(model)))
        values = scaled = select_dense_columns(vectors, non_text_columns).astype(np.float64)
        offsets = np.arange(len(model.columns) + 1)
        for step in reversed(model.maps[0].steps):
            if isinstance(step, Standardize | Whiten):
                values = step.inverse_transform(values)
            elif isinstance(step, ScaleColumns):
                values = as_dense(step.inverse_transform(values.astype(np.float32))).astype(np.float64)
            elif isinstance(step, OneHot):
                offsets = step.offsets
        fractions = sizes / sizes.sum()
        return UnscaledCentres(model, values, fractions @ values, np.square(scaled - fractions @ scaled), offsets)

    def describe_top_columns(self, cluster: int) -> Iterator[str]:
        """Yield one line for each of the columns in which `cluster` deviates most from the overall mean."""
        columns, centre, means = self.model.columns, self.values[cluster], self.overall_means
        deviations = np.add.reduceat(self.squared_deviations[cluster], self.column_offsets[:-1])
        for j in np.argsort(-deviations, kind="stable")[:_TOP_COLUMN_COUNT].tolist():
            start, name = self.column_offsets[j], columns.features[j].name
            if columns.level_counts[j]:
                level = int((centre - means)[start : self.column_offsets[j + 1]].argmax())
                fractions = f"{abs(centre[start + level]):.0%} (overall {abs(means[start + level]):.0%})"
                yield f"{name}: {columns.format_value(j, level)} in {fractions}"
            else:
                overall = columns.format_value(j, means[start])
                yield f"{name}: {columns.format_value(j, centre[start])} (overall {overall})"

    def to_table(self) -> dict[str, Any]:
        """Return named columns with one row per cluster. A categorical column gives the most frequent category."""
        table: dict[str, Any] = {}
        for j, feature in enumerate(self.model.columns.features):
            values, column = self.values[:, self.column_offsets[j] : self.column_offsets[j + 1]], feature.column
            if column.categories:
                table[feature.name] = [*map(feature.format_value, values.argmax(axis=1))]
            elif column.is_time:
                table[feature.name] = [*map(feature.format_value, values[:, 0])]
            else:  # Centres are float32, and more digits would be noise.
                tolerance = _ROUNDING_TOLERANCE * abs(self.overall_means[self.column_offsets[j]])
                denoised = np.where(abs(values[:, 0]) < tolerance, 0, values[:, 0])
                table[feature.name] = np.array([feature.to_column_units(float(f"{x:.6g}")) for x in denoised])
        return table


def has_invertible_preprocessing(model: StoredModel) -> bool:
    """Return whether the centres are means of rows whose preprocessing can be inverted."""
    invertible_steps = OneHot, ScaleColumns, Standardize, Whiten, AppendText
    is_invertible = all(isinstance(step, invertible_steps) for step in model.maps[0].steps)
    return is_invertible and model.get_single_dictionary().method == "kmeans"


def get_dictionary_column_names(model: StoredModel) -> list[str]:
    """Return the name of each column of the dictionary."""
    if one_hot := OneHot.from_columns(model.columns):
        return [*one_hot.get_feature_names(model.columns), *_get_vocabulary_words(model)]
    return [*map(str, model.columns.ids.tolist())]


def find_top_words(model: StoredModel, sizes: Doubles) -> list[list[str]]:
    """Return each cluster's words and word pairs of highest weight × log(weight / mean weight); [] without text."""
    if not (words := _get_vocabulary_words(model)):
        return []
    vectors = as_sparse(model.get_single_dictionary().vectors)
    names = np.array([""] * (vectors.width - len(words)) + list(words), object)
    totals = np.bincount(vectors.indices, vectors.values * sizes[vectors.get_row_indices()], vectors.width)
    mean_weights = totals / sizes.sum()
    top_words = []
    for cluster in range(len(vectors)):
        centre = vectors[cluster : cluster + 1]
        weights = np.where(names[centre.indices] != "", np.maximum(centre.values, 0), 0)
        scores = weights * np.log(np.maximum(weights / np.maximum(mean_weights[centre.indices], 1e-9), 1.01))
        order = np.argsort(-scores, kind="stable")[: 4 * _TOP_WORD_COUNT]
        ranked_words = names[centre.indices[order[scores[order] > 0]]]
        top_words.append(list(dict.fromkeys(ranked_words))[:_TOP_WORD_COUNT])
    return top_words


def build_cluster_table(model: StoredModel, profiles: ClusterProfiles | None = None) -> dict[str, Any]:
    """Return named columns with one row per cluster. Without `profiles`, use training sizes and omit typical rows."""
    dictionary = model.get_single_dictionary()
    sizes = profiles.sizes if profiles else dictionary.counts
    if sizes is None:
        sizes = np.ones(len(dictionary))
    table: dict[str, Any] = {"cluster": np.arange(len(sizes)), "rows": sizes.round(2)}
    if top_words := find_top_words(model, sizes):
        table["words"] = [", ".join(words) for words in top_words]
    if profiles:
        table["spread"] = profiles.rms_distances.astype(np.float32)
        for rank, examples in enumerate(zip_longest(*profiles.nearest_rows), 1):
            table[f"typical {rank}"] = [example.display_name if example else "" for example in examples]
    if model.columns.schema and has_invertible_preprocessing(model):
        centres = UnscaledCentres.from_model(model, sizes).to_table()
        table |= {f"{name} (centre)" if name in table else name: values for name, values in centres.items()}
    return table


def _get_vocabulary_words(model: StoredModel) -> tuple[str, ...]:
    return next((step.words for step in model.maps[0].steps if isinstance(step, AppendText)), ())
