"""The registry of dictionary trainers, by the name that `--method` takes."""

from sofia_py.runtime.registry import Registry

TRAINERS = Registry(
    __name__,
    {
        "kmeans": "kmeans.KMeansTrainer",
        "random": "random.RandomTrainer",
        "samples": "random.SampleTrainer",
        "omp": "sparse_coding.OmpTrainer",
        "sparse-coding": "sparse_coding.SparseCodingTrainer",
        "rbm": "networks.RbmTrainer",
        "autoencoder": "networks.AutoencoderTrainer",
    },
)
