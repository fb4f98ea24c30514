"""The implementation of the names that `sofia_py` exports. Import them from there."""
