"""Peak memory against --memory, for each tool on random shapes of input."""
