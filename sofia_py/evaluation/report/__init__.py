"""The report of a fit, as one self-contained HTML page."""
