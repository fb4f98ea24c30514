"""The comparison on real tables."""
