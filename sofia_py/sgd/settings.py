"""The settings of stochastic training, with Sofia-ML's names and defaults."""

import math
from dataclasses import dataclass

from sofia_py.runtime.errors import SettingError, mark_setting

# Each learner is an update rule, for some followed by a projection. The properties below rely on this order.
HINGE, LOGISTIC, SQUARED, PERCEPTRON, PASSIVE_AGGRESSIVE, ROMMA = range(6)
LEARNERS = {
    "pegasos": HINGE,
    "sgd-svm": HINGE,
    "passive-aggressive": PASSIVE_AGGRESSIVE,
    "margin-perceptron": PERCEPTRON,
    "romma": ROMMA,
    "logreg": LOGISTIC,
    "logreg-pegasos": LOGISTIC,
    "least-mean-squares": SQUARED,
}
LOOPS = ("stochastic", "balanced-stochastic", "roc", "rank", "query-norm-rank", "combined-roc", "combined-ranking")
SCHEDULES = ("pegasos", "basic", "constant")
DEFAULT_ITERATIONS = 100_000

# On non-separable rows ROMMA's weights grow without bound. At this norm only their direction matters.
ROMMA_RADIUS = 1e18


@dataclass(frozen=True)
class SgdSettings:
    learner: str = "pegasos"
    loop: str = "stochastic"
    schedule: str = "pegasos"
    lambda_: float = 0.1
    iterations: int | None = None  # None: `DEFAULT_ITERATIONS`, and more until the weights converge.
    rank_step_probability: float = 0.5
    passive_aggressive_c: float = 1e7
    passive_aggressive_lambda: float = 0.0
    perceptron_margin_size: float = 1.0

    def __post_init__(self) -> None:
        if self.schedule == "pegasos" and not self.lambda_ and self.update_rule < PASSIVE_AGGRESSIVE:
            raise SettingError(f"{mark_setting('lambda_')} must be > 0 with {mark_setting('schedule')} pegasos, got 0")

    @property
    def update_rule(self) -> int:
        return LEARNERS[self.learner]

    @property
    def is_regression(self) -> bool:
        return self.update_rule == SQUARED

    @property
    def has_weight_decay(self) -> bool:
        return self.update_rule < PERCEPTRON

    @property
    def is_ranking(self) -> bool:
        return "rank" in self.loop

    @property
    def projection_radius(self) -> float:
        """The radius of the ball that the weights are projected into."""
        if self.update_rule == ROMMA:
            return ROMMA_RADIUS
        penalty = self.lambda_ if self.learner in ("pegasos", "logreg-pegasos", "least-mean-squares") else 0
        if self.update_rule == PASSIVE_AGGRESSIVE:
            penalty = self.passive_aggressive_lambda
        return penalty**-0.5 if penalty else math.inf
