"""In-memory rows: dense and sparse matrices, their text fields, table schemas and a model's columns."""

# Where a model must not store rows, it stores means of this many. Statistical offices commonly publish no smaller cell.
MIN_GROUP_ROWS = 5  # Defined here so that `--help` can import it without NumPy.
