"""Fit a model to labelled rows (`sofia-fit`). `fit.py` is the entry point, and the other modules are its stages."""
