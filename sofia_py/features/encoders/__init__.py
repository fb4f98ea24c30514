"""The registry of encoders, which turn a row's distances or dot products with a dictionary into codes."""

from sofia_py.runtime.registry import Registry

ENCODERS = Registry(
    __name__,
    {
        "rbf": "distance.RbfEncoder",
        "laplacian": "distance.LaplacianEncoder",
        "local": "distance.LocalEncoder",
        "squared-distance": "distance.SquaredDistanceEncoder",
        "triangle": "distance.TriangleEncoder",
        "nearest": "distance.NearestEncoder",
        "soft-threshold": "signed.SoftThresholdEncoder",
        "omp": "signed.OmpEncoder",
        "sparse-coding": "signed.SparseCodingEncoder",
        "natural": "signed.NaturalEncoder",
    },
)
