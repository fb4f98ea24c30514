"""Input and output: file formats, row sources, sampling, atomic output files and the Dask back end."""
