"""File formats: parsers and writers for rows, matrices, predictions and model files."""
