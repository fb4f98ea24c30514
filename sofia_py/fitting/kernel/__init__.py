"""The kernel component: Nyström kernel ridge regression on k-means centres, in a learned metric."""
