"""Tiny models that together contain every component that an archive can store."""

from dataclasses import replace
from functools import cache

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps import STEPS
from sofia_py.linear.head import Calibration, InverseLink, LinearHead
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.model.intervals import ConformalIntervals, NoiseFactor, NoiseModel, NoveltyModel
from sofia_py.model.model import DecisionRule, StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.schema import CATEGORY, DATE, HOUR, ID, LABEL, Column, Schema

SAMPLE_TABLE = b"id,zone,x,at,y\nA,east,1.5,2024-02-22 10:30,no\nB,new,,2024-02-23 08:00,yes\nC,,-3,,no\n"


def draw_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def make_int_array(*numbers):
    return np.array(numbers, np.int64)


@cache
def build_encoder_models():
    """Return one model per encoder. Together they have every kind of head, and the steps of format 1."""
    steps = (
        STEPS["standardize"](np.zeros(3), np.ones(3)),
        STEPS["normalize-rows"](),
        STEPS["whiten"](draw_normal(3), draw_normal(3, 3)),
        STEPS["unit-rows"](),
        STEPS["warp"](np.sort(draw_normal(3, 4)), draw_normal(3, 4)),
        STEPS["metric"](draw_normal(3), draw_normal(3), draw_normal(3, 3)),
    )
    columns, models = ModelColumns(np.array([1, 2, 7], np.uint32)), []
    for index, name in enumerate(ENCODERS.names):
        method = "rbm" if name == "natural" else "kmeans"
        dictionary = Dictionary(draw_normal(5, 3), method, np.ones(5), draw_normal(5), draw_normal(5))
        feature_map = FeatureMap(dictionary, steps=steps[index : index + 2])
        model = StoredModel(columns, (feature_map,) * (1 + index % 2))
        model = model.configure_encoder(name, top_k=index % 3 or None)
        classes = ("0", "1", "2")[: [0, 2, 3][index % 3]]
        output_count = 3 if len(classes) == 3 else 1
        calibration = Calibration(np.zeros(1), np.ones(2)) if classes else None
        head = LinearHead(draw_normal(model.width, output_count), np.zeros(output_count), classes, calibration)
        models.append(replace(model, head=head))
    for method, training in ("omp", {"nonzeros": 2}), ("sparse-coding", {"lambda": 0.5}):
        models.append(StoredModel(columns, (FeatureMap(Dictionary(draw_normal(5, 3), method, training=training)),)))
    return models


@cache
def build_fitted_models():
    """Return models like those of sofia-fit and sofia-kmeans for SAMPLE_TABLE, and of sofia-fit for libsvm rows."""
    inputs = [
        Column("id", ID),
        Column("zone", kind=CATEGORY, categories=["east", "west"]),
        Column("x"),
        Column("at", unit=DATE, offset=19775.0, cycles=[HOUR]),
    ]
    classes = Column("y", LABEL, CATEGORY, categories=["no", "yes"], original_categories=["no", "yes"])
    labelled, unlabelled = (
        ModelColumns.from_schema(Schema(columns, True, ",")) for columns in ([*inputs, classes], inputs)
    )
    one_hot = STEPS["one-hot"].from_columns(unlabelled)
    embed = STEPS["embed"](
        make_int_array(1, 2, 3),
        draw_normal(3),
        make_int_array(1),
        make_int_array(0),
        make_int_array(0, 4),
        draw_normal(2, 4),
    )
    gather = STEPS["gather"](make_int_array(0, 0, 1, -1), make_int_array(1, 2, 0, 0))
    keys = np.array([5, 2**31, 7, 8, 2**32 - 1], np.uint32)
    crosses = STEPS["cells"](
        make_int_array(0, 1, 1),
        np.sort(draw_normal(20)),
        make_int_array(0, 0, 18, 20),
        make_int_array(0, 1, 2),
        make_int_array(0, 1, 3),
        keys,
        make_int_array(0, 2, 5),
    )

    def build_maps(first_step, width):
        views = ((first_step, STEPS["metric"](draw_normal(width), draw_normal(width))),)
        kriging = STEPS["kriging"](
            views,
            draw_normal(width, 2),
            draw_normal(6, 2),
            draw_normal(2, 2),
            make_int_array(0, 2, 6),
            draw_normal(6) ** 2,
            3,
        )
        centres = FeatureMap(Dictionary(draw_normal(5, width), "kmeans", np.ones(5)), steps=(first_step,))
        return centres, FeatureMap(None, steps=(kriging,))

    def build_model(columns, feature_maps, classes=(), **components):
        ranges = FeatureRanges(-np.ones(4, "f4"), np.ones(4, "f4"))
        model = StoredModel(columns, feature_maps, feature_ranges=ranges, **components).configure_encoder()
        link = None if classes else InverseLink(0.0, 1.1, 9.0)
        return replace(model, head=LinearHead(draw_normal(model.width, 1), np.zeros(1), classes, link=link))

    intervals = ConformalIntervals(
        make_int_array(0, 1),
        NoiseModel(1.0, (NoiseFactor(2, np.arange(2.0), np.zeros(3)),)),
        NoveltyModel(np.zeros(2), np.ones(2), np.ones(2), np.eye(2), 1.0),
        np.linspace(-1, 1, 9),
    )
    table_maps = *build_maps(embed, 5), FeatureMap(None, steps=(crosses,))
    return [
        build_model(labelled, table_maps, ("0", "1"), decision=DecisionRule(1, 0.3)),
        build_model(unlabelled, (*table_maps[1:], FeatureMap(None, steps=(one_hot,))), intervals=intervals),
        build_model(
            ModelColumns(np.array([1, 2, 3, 7], np.uint32)),
            (*build_maps(gather, 2), FeatureMap(None, steps=(gather, crosses))),
            intervals=intervals,
        ),
        StoredModel(labelled, build_maps(one_hot, 5)[:1]),
    ]
