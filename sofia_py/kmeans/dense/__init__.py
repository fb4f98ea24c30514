"""The automatic method for dense rows."""
