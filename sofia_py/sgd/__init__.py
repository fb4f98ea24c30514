"""Sofia-ML's linear classifiers and rankers, trained by stochastic steps on sampled rows or pairs."""
