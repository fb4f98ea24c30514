"""Settings for k-means training."""

from dataclasses import dataclass, field, replace
from typing import Self

from sofia_py.runtime.errors import SettingError, mark_setting

AUTO = "auto"
SEEDING_METHODS = (
    "random",
    "kmeans_pp",
    "optimized_kmeans_pp",
    "optimized_kmeans_pp_ti",
    "sampling_kmeans_pp",
    "sampling_farthest",
)
OPTIMISERS = ("mini_batch_kmeans", "batch_kmeans", "sgd_kmeans")
MAX_KMEANS_STEPS, DEFAULT_MINI_BATCH_SIZE = 100_000, 100
AUTO_K_RANGE = 2, 20  # Users can rarely distinguish more segments than this.


@dataclass(frozen=True)
class KMeansSettings:
    k: int
    seeding: str = AUTO
    optimiser: str = AUTO
    iterations: int | None = None  # None means until convergence, or MAX_KMEANS_STEPS.
    batch_size: int | None = None  # None means DEFAULT_MINI_BATCH_SIZE.
    sample_size: int = 1000  # Candidate rows per centre, for the `sampling_*` seeding methods.
    l1_radius: float | None = None
    l1_epsilon: float = 0.0
    decay: float = 1.0  # Factor applied to the counts of existing centres when training continues.
    spherical: bool = False  # Centres have unit norm. The rows must have unit norm too.
    restarts: int = 1
    fast: bool = False  # Train on fewer rows, with less refinement.
    # If set, values from min_k to k are compared, and the best is trained.
    min_k: int | None = field(default=None, metadata={"key": "least_k"})
    balance: bool = False  # Equalise cluster sizes, for an inverted-file index.

    def __post_init__(self) -> None:
        if self.spherical and self.l1_radius:
            raise SettingError(f"{mark_setting('spherical')} cannot be combined with {mark_setting('l1_lambda')}")
        if (self.fast or self.balance) and not self.is_automatic:
            flag = mark_setting("fast" if self.fast else "balance")
            raise SettingError(f"{flag} requires the automatic method; omit {format_method_settings()}")

    @property
    def is_automatic(self) -> bool:
        """Whether the method is selected automatically, because none of Sofia-ML's method settings is set."""
        step_settings = self.iterations, self.batch_size, self.l1_radius
        return self.seeding == self.optimiser == AUTO and step_settings == (None, None, None)

    def resolve_defaults(self) -> Self:
        """Return a copy in which automatic choices are replaced by k-means++ and mini-batches."""
        return replace(
            self,
            seeding="kmeans_pp" if self.seeding == AUTO else self.seeding,
            optimiser="mini_batch_kmeans" if self.optimiser == AUTO else self.optimiser,
            batch_size=self.batch_size or DEFAULT_MINI_BATCH_SIZE,
            fast=False,
            balance=False,
        )

    @property
    def rereads_input(self) -> bool:
        """Whether training may make passes over the full input. With `balance` they would undo the balancing."""
        return self.optimiser == "batch_kmeans" or (self.is_automatic and not self.balance)


def format_method_settings() -> str:
    """Return the names of the settings that disable the automatic method, for a message."""
    return ", ".join(map(mark_setting, ("init_type", "opt_type", "iterations", "mini_batch_size", "l1_lambda")))
