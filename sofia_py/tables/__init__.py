"""Read tables as rows: open a file, infer its schema from column statistics, and parse each column by its kind."""
