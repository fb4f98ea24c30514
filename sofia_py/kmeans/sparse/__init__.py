"""The automatic method for sparse rows."""
