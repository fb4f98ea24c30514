"""The names under which model files store the steps of a feature map."""

from sofia_py.runtime.registry import Registry

STEPS = Registry(
    __name__,
    {
        "one-hot": "tabular.OneHot",
        "standardize": "scaling.Standardize",
        "scale-columns": "column_scaling.ScaleColumns",
        "normalize-rows": "scaling.NormalizeRows",
        "whiten": "scaling.Whiten",
        "tf-idf": "tabular.AppendText",
        "unit-rows": "scaling.UnitRows",
        "warp": "metric.InputWarp",
        "metric": "metric.LearnedMetric",
        "gather": "tabular.GatherColumns",
        "mask": "tabular.MaskColumns",
        "embed": "tabular.TableEmbedding",
        "cells": "crosses.FeatureCrosses",
        "kriging": "kriging.Kriging",
        "trend": "trend.Trend",
    },
)
