"""Start-up, text, mapping and k-means, each compared with the fastest alternatives."""
