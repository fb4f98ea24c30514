"""k-means training and assignment: bisecting with Hartigan's method, mini-batches (Sculley, 2010) and Lloyd steps."""
