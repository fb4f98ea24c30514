"""Linear models over features."""
