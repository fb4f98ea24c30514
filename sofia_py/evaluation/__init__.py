"""Evaluation: metrics, baselines, diagnostics, decision thresholds, intervals, importances and the HTML report."""
