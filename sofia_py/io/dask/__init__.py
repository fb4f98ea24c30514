"""The Dask back end, which runs passes on an existing cluster. Only this package imports Dask and fsspec."""
