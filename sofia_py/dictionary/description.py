"""Text descriptions of a model and of its clusters."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps import STEPS
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.crosses import FeatureCrosses
from sofia_py.features.steps.kriging import Kriging
from sofia_py.kmeans.profiles import (
    ClusterProfiles,
    ExampleRow,
    UnscaledCentres,
    build_cluster_table,
    find_top_words,
    get_dictionary_column_names,
    has_invertible_preprocessing,
)
from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS
from sofia_py.model.model import StoredModel
from sofia_py.rows.matrix import as_dense
from sofia_py.rows.schema import DROPPED, FREE_TEXT, VECTOR, Schema
from sofia_py.runtime.registry import Registry
from sofia_py.runtime.stored_keys import get_stored_values

_MAX_LISTED_VALUES, _MAX_LISTED_NAMES = 8, 8
_MAX_COMMENT_LENGTH = 200
_WEAK_SILHOUETTE = 0.25  # A lower silhouette conventionally indicates no cluster structure.


def describe_model(model: StoredModel) -> Iterator[str]:
    """Return the lines that describe the model's columns, feature maps, head and stored data."""
    ids = model.columns.ids
    entries = [("columns", f"{len(ids)}, from feature {ids[0]} to {ids[-1]}" if len(ids) else "0")]
    if model.columns.schema:
        entries = [*_describe_table_columns(model, model.columns.schema)]
    if model.columns.vocabulary:
        entries = [("columns", f"{len(ids)}, named in VW's format")]
        entries.append(("namespaces", ", ".join(model.columns.vocabulary.namespaces) or "all"))
    for map_number, feature_map in enumerate(model.maps, 1):
        if len(model.maps) > 1:
            entries.append(("feature map", f"{map_number} of {len(model.maps)}"))
        entries += _describe_feature_map(feature_map)
    if model.head is not None:
        entries.append(("linear head", f"on {model.width} features"))
    entries.append(("holds", describe_stored_data(model)))
    if model.info:
        entries.append(("made with", _format_settings(model.info | {"holds": None})))
    return (f"{name + ':' if name else '':15}{_escape_unprintable(text)}" for name, text in entries if text)


def _describe_table_columns(model: StoredModel, schema: Schema) -> Iterator[tuple[str, str]]:
    features, ranges, vector_kinds = model.columns.features, model.feature_ranges, (VECTOR, FREE_TEXT)
    scalar_features = {j: feature for j, feature in enumerate(features) if feature.column.kind not in vector_kinds}
    vector_columns = [column for column in schema.feature_columns if column.kind in vector_kinds]
    yield "columns", str(len(scalar_features) + len(vector_columns))
    for column in vector_columns:
        yield "", f"{column.name}: " + (f"a vector of {column.length}" if column.kind == VECTOR else "text")
    for j, feature in scalar_features.items():
        column = feature.column
        kind = "a time" if column.is_time else "a number"
        if column.categories:
            kind = f"one of {len(column.categories)}: {_format_names(column.categories)}"
        elif ranges:
            kind = f"from {feature.format_value(ranges.low[j])} to {feature.format_value(ranges.high[j])}"
        yield "", f"{feature.name}: {kind}"
    if label := schema.label:
        classes = _format_names([*schema.class_names.values()])
        yield "label", f"{label.name}: {classes}" if classes else label.name
    yield "id", schema.id.name if schema.id else ""
    yield "left out", _format_names([column.name for column in schema.columns if column.role == DROPPED])


def _describe_feature_map(feature_map: FeatureMap) -> Iterator[tuple[str, str]]:
    yield "preprocessing", ", ".join(_format_component(STEPS, step) for step in feature_map.steps) or "none"
    if (dictionary := feature_map.dictionary) is not None:
        kind = "centres" if dictionary.method == "kmeans" else "atoms"
        yield "dictionary", f"{len(dictionary)} {kind}, by {dictionary.method}"
        yield "training", _format_settings(dictionary.training)
        encoder = feature_map.encoder or feature_map.default_encoder
        yield "encoder", _format_component(ENCODERS, encoder) if encoder else "not stored"
    yield "pruning", _format_settings({"threshold": feature_map.threshold or None, "top-k": feature_map.top_k})


def describe_stored_data(model: StoredModel) -> str:
    """Return one line on what the model file reveals of its training data, for deciding who may have the file."""
    if model.has_rare_hashes:
        count = model.min_source_rows
        return f"no training row: each vector blends {count} rows or more, and rarer categories and words are hashed"
    if model.min_source_rows > 1:
        return f"no training row: each vector, category and word comes from {model.min_source_rows} rows or more"
    steps = [step for feature_map in model.maps for step in feature_map.steps]
    items = [
        f"{len(step.reference_points)} training rows, as neighbours" for step in steps if isinstance(step, Kriging)
    ]
    if model.intervals and not model.intervals.novelty.points_are_means:
        items.append(f"{len(model.intervals.novelty.reference_points)} training rows, for intervals")
    dictionaries = [feature_map.dictionary for feature_map in model.maps if feature_map.dictionary is not None]
    items += dict.fromkeys(
        map(_describe_vectors, dictionaries)
    )  # The kernels of a fit share centres, so list them once.
    if any(isinstance(step, FeatureCrosses) for step in steps):
        items.append("bins that may each have a single row")
    schema = model.columns.schema
    column_data = {
        "each column's range": model.feature_ranges is not None,
        "quantiles of columns": any(item.column_steps for item in model.maps)
        or any(isinstance(step, ScaleColumns) for step in steps),
        "names of categories": schema and any(column.categories for column in schema.feature_columns),
        "hashed words": schema and schema.text_columns,
        "names of features": model.columns.vocabulary,
    }
    stored_names = [name for name, is_stored in column_data.items() if is_stored]
    return "; ".join((items or ["no training row"]) + stored_names)


def _describe_vectors(dictionary: Dictionary) -> str:
    noun = "centres" if dictionary.method == "kmeans" else "atoms"
    origin = "are training rows" if dictionary.method == "random" else "may be single training rows"
    return f"{len(dictionary)} {noun}, which {origin}"


def describe_k_candidates(dictionary: Dictionary) -> Iterator[str]:
    """Yield a table of the values of k that were compared, or nothing if k was fixed."""
    candidates = dictionary.training_record.k_candidates
    if candidates:
        yield "    k  mean squared distance  silhouette  smallest cluster"
    for candidate in candidates:
        line = "{k:5}  {objective:21.4g}  {silhouette:10.3f}  {smallest:16.1%}".format(**candidate)
        yield f"{line}  <- chosen" if candidate["k"] == len(dictionary) else line
    if candidates and max(candidate["silhouette"] for candidate in candidates) < _WEAK_SILHOUETTE:
        yield f"No silhouette reaches {_WEAK_SILHOUETTE}: the rows have no distinct clusters, so set k by application."


def describe_clusters(model: StoredModel, profiles: ClusterProfiles | None) -> Iterator[str]:
    """Yield lines that describe the clusters, largest first. Without `profiles`, sizes are those of training."""
    dictionary = model.get_single_dictionary()
    sizes = profiles.sizes if profiles else dictionary.counts
    if sizes is None or not (total := sizes.sum()):
        return
    noun = "cluster" if dictionary.method == "kmeans" else "atom"
    if profiles:
        objective = profiles.squared_distance_sums.sum() / total
        yield f"{'rows:':15}{total:.12g}, at a mean squared distance of {objective:.5g}"
    yield f"{'numbers:':15}from 0, as in assignments; in a mapping, {noun} j is feature j + 1"
    # Without preprocessing, centres are already in input units, and often far too wide to copy.
    needs_unscaling = model.maps[0].steps and has_invertible_preprocessing(model)
    centres = UnscaledCentres.from_model(model, sizes) if needs_unscaling else None
    names, spreads = get_dictionary_column_names(model), profiles.rms_distances if profiles else None
    get_name = model.columns.get_printable_name if model.columns.vocabulary else names.__getitem__
    words = find_top_words(model, sizes)
    for cluster in np.argsort(-sizes, kind="stable"):
        size = round(sizes[cluster], 2)
        percentage = f" ({sizes[cluster] / total:.1%})" if size else ""
        spread = f", spread {spreads[cluster]:.3g}" if size and spreads is not None else ""
        yield f"\n{noun} {cluster}: {size:.12g} {'row' if size == 1 else 'rows'}{percentage}{spread}"
        if words:
            yield _escape_unprintable(f"  words:     {', '.join(words[cluster]) or 'none'}")
        if centres:
            yield from (_escape_unprintable(f"  {line}") for line in centres.describe_top_columns(cluster))
        elif not words:
            vector = as_dense(dictionary.vectors[cluster : cluster + 1])[0]
            nonzeros = np.flatnonzero(vector)
            top_columns = nonzeros[np.argsort(-np.abs(vector[nonzeros]), kind="stable")[:_MAX_LISTED_VALUES]]
            values = " ".join(f"{get_name(j)}:{vector[j]:.3g}" for j in top_columns)
            yield _escape_unprintable(f"  strongest: {values or 'none'}")
        for example in profiles.nearest_rows[cluster] if profiles else ():
            yield _escape_unprintable(f"  nearest:   {_format_example(example, bool(model.columns.schema))}")


def write_cluster_descriptions(model: StoredModel, profiles: ClusterProfiles | None, out: Any, extension: str) -> None:
    """Write the clusters to `out`: as a table if `extension` is a table format, and otherwise as text."""
    if extension in TABLE_OUTPUT_FORMATS:
        from sofia_py.io.formats.arrow import write_table

        write_table(build_cluster_table(model, profiles), out, extension)
    else:
        out.write("".join(f"{line}\n" for line in describe_clusters(model, profiles)).encode())


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (", …" if len(names) > _MAX_LISTED_NAMES else "")


def _format_example(example: ExampleRow, is_table: bool) -> str:
    comment, label = (value.decode(errors="backslashreplace") for value in (example.comment, example.label))
    line = f"{example.file}:{example.line}, distance {example.distance:.3g}"
    if not (is_table and label == "?"):
        line += f", label {label}"
    if comment:
        line += f" # {comment[:_MAX_COMMENT_LENGTH]}{'…' if len(comment) > _MAX_COMMENT_LENGTH else ''}"
    return f"{line}: {example.text}" if example.text else line


def _format_component(registry: Registry, component: Any) -> str:
    settings = _format_settings({key.rstrip("_"): value for key, value in get_stored_values(component).items()})
    return registry.get_name(component) + (f" ({settings})" if settings else "")


def _format_settings(values: dict[str, Any]) -> str:
    """Format the entries of `values` that are numbers or strings."""
    return ", ".join(
        f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
        if isinstance(value, int | float | str)
    )


def _escape_unprintable(text: str) -> str:
    """Escape control characters, so that text from an input file cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
