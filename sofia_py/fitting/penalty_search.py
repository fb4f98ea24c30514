"""Grid search for a head's penalty, and optionally gamma and the number of centres, within a time budget."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from sofia_py.evaluation.limits import MAX_FULL_SEARCH_FEATURES, MAX_PARALLEL_FOLD_BYTES, MAX_PARALLEL_FOLD_ROWS
from sofia_py.evaluation.summary import HeadDescription
from sofia_py.features.steps.scaling import compute_column_moments
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold, compute_excess_error
from sofia_py.fitting.plan import HeadPlan
from sofia_py.linear.examples import InMemoryExamples, map_in_batches
from sofia_py.linear.head import LinearHead
from sofia_py.linear.iterative import LbfgsSolver
from sofia_py.linear.ridge import RidgeSolver
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order


class TrialOutcome(NamedTuple):
    # For a linear model of wide rows, only the held-out scores are kept, as they are far smaller.
    predictor_or_scores: Predictor | DoubleMatrix
    errors: Doubles  # One for each held-out row.


@dataclass(frozen=True)
class PenaltyTrial:
    """A solver on one set of features, used to evaluate penalties and then to fit the entire sample."""

    features: ComponentFeatures
    solver: RidgeSolver | LbfgsSolver
    base_penalty: float  # The unit of the grid's multipliers, relative to the summed loss.
    stored_features: Matrix | None  # For all rows. If None, they are computed per batch.

    @staticmethod
    def from_features(
        plan: HeadPlan,
        features: ComponentFeatures,
        data: TrainingData,
        penalties: Callable[[Matrix, Array], Array] | None = None,
    ) -> PenaltyTrial:
        """Return a trial with an L2 penalty, uniform unless `penalties(features, variances)` gives each weight's."""
        matrix = data.matrix if features.is_identity else map_in_batches(data.matrix, features)
        variances = compute_column_moments(matrix, None if np.ptp(data.weights) == 0 else data.weights).variance
        regulariser = penalties(matrix, variances) if penalties else np.ones(len(variances))
        base_penalty = float(np.sum(variances / regulariser)) or 1.0
        return PenaltyTrial(features, make_solver(plan, data, regulariser, matrix), base_penalty, matrix)

    def evaluate_penalties(
        self, data: TrainingData, fold: Fold, penalties: dict[float, float], fractions: Sequence[float], deadline: float
    ) -> dict[tuple[float, float], TrialOutcome]:
        """Return the outcomes on `fold` by (multiplier, centre fraction). `penalties` is keyed by multiplier."""
        self.solver.set_examples(self._make_examples(data, data.training_weights))
        self.solver.start_trial(deadline)
        widths = [self._count_features(data, fraction) for fraction in fractions]
        subsets = [self._truncate_features(data, fraction) for fraction in fractions]
        results: dict[tuple[float, float], TrialOutcome] = {}
        losses: list[float] = []
        with track_progress("choosing the penalty", len(penalties)) as advance:
            for multiplier, penalty in penalties.items():
                heads = self.solver.solve_heads(penalty, widths)
                head_scores = self._score_heads(data, fold.rows, heads)
                for fraction, features, head, scores in zip(fractions, subsets, heads, head_scores):
                    is_wide = not features.centre_count and head.weights.nbytes > scores.nbytes
                    retained = scores if is_wide else Predictor(features.copy_without_caches(), head)
                    results[multiplier, fraction] = TrialOutcome(retained, fold.compute_errors(data.task, scores))
                losses.append(results[multiplier, fractions[0]].errors.mean())
                advance()
                is_costly = widths[0] > MAX_FULL_SEARCH_FEATURES
                if time.monotonic() > deadline or (is_costly and _should_stop_early(losses)):
                    break
        return results

    def fit_sample(self, data: TrainingData, penalty: float, fraction: float) -> Predictor:
        """Return a predictor for all rows. After `evaluate_penalties` on `data`, only its held-out rows are added."""
        added = self._make_examples(data, data.weights - data.training_weights) if len(data.held_out_rows) else None
        self.solver.set_examples(self._make_examples(data, data.weights), added)
        head = self.solver.solve_heads(penalty, [self._count_features(data, fraction)])[0]
        self.solver.clear_examples()
        return Predictor(self._truncate_features(data, fraction), head)

    def _truncate_features(self, data: TrainingData, fraction: float) -> ComponentFeatures:
        return self.features.truncate_centres(self._count_features(data, fraction)) if fraction < 1 else self.features

    def _count_features(self, data: TrainingData, fraction: float) -> int:
        return math.ceil(fraction * self.features.maps[0].get_output_width(data.matrix.shape[1]))

    def _make_examples(self, data: TrainingData, weights: Doubles) -> InMemoryExamples:
        if self.stored_features is None:
            return InMemoryExamples(data.matrix, data.labels, weights, self.features)
        return InMemoryExamples(self.stored_features, data.labels, weights)

    def _score_heads(self, data: TrainingData, rows: Ints, heads: Sequence[LinearHead]) -> list[DoubleMatrix]:
        """Return each head's scores. The heads are concatenated, so that each row is mapped once."""
        width, examples = len(heads[0].weights), self._make_examples(data, data.weights)
        padded = [np.pad(head.weights, ((0, width - len(head.weights)), (0, 0))) for head in heads[1:]]
        weights = np.hstack([heads[0].weights, *padded]) if padded else heads[0].weights
        joint = replace(heads[0], weights=weights, biases=np.hstack([head.biases for head in heads]))

        def score_batch(indices: Array) -> Array:
            return joint.compute_scores(examples.compute_features(indices))

        return np.hsplit(np.asarray(map_in_batches(rows, score_batch)), len(heads))


def make_solver(plan: HeadPlan, data: TrainingData, regulariser: Array, features: Matrix) -> RidgeSolver | LbfgsSolver:
    """Return a direct ridge solver if narrow enough, else L-BFGS. `regulariser` is a matrix or its diagonal."""
    if len(regulariser) <= plan.max_gram_width:
        return RidgeSolver(data.task, regulariser)
    return LbfgsSolver(data.task, regulariser, plan.loss, features, plan.memory, plan.max_passes)


def _should_stop_early(losses: Sequence[float]) -> bool:
    """Return whether weaker penalties have increased the loss, or have stopped reducing it."""
    has_stalled = len(losses) > 6 and min(losses[-2:]) > 0.998 * min(losses[:-2])
    return has_stalled or (len(losses) > 3 and losses[-1] > 1.01 * min(losses))


FeatureLearner = Callable[[TrainingData, float], ComponentFeatures]  # Takes a deadline; ignores held-out labels.
TrialFactory = Callable[[ComponentFeatures, TrainingData], PenaltyTrial]


class GridPoint(NamedTuple):
    gamma_multiplier: float
    penalty_multiplier: float
    centre_fraction: float


def search_penalty(
    name: str,
    data: TrainingData,
    plan: HeadPlan,
    features: ComponentFeatures | FeatureLearner,
    make_trial: TrialFactory,
    folds: Sequence[Fold],
    time_budget: TimeBudget,
) -> Component:
    """Return the component for the best grid point. Learned features are refitted per fold, to avoid leakage."""
    search = _GridSearch(data, plan, features, make_trial, time_budget)
    folds, outcomes = search.evaluate_grid(folds)
    errors = {point: np.concatenate([outcome.errors for outcome in outcomes[point]]) for point in outcomes}
    first_errors = next(iter(errors.values()))
    best = min(errors, key=lambda point: compute_excess_error(errors[point], first_errors, plan.grid.prefer_first))
    predictors, scores = [], []
    for (result, _), fold in zip(outcomes[best], folds):
        if isinstance(result, Predictor):
            predictors.append(result)
            result = replace(result, features=result.features.copy_without_caches()).compute_scores(
                data.matrix[fold.rows]
            )
        scores.append(result)
    return Component(name, folds, np.vstack(scores), cache(lambda: search.refit_predictor(best, folds)), predictors)


class _GridSearch:
    """Caches the last features and trial, since the refit can often just add the held-out rows to them."""

    def __init__(
        self,
        data: TrainingData,
        plan: HeadPlan,
        features: ComponentFeatures | FeatureLearner,
        make_trial: TrialFactory,
        time_budget: TimeBudget,
    ) -> None:
        self.data, self.plan, self.make_trial, self.time_budget = data, plan, make_trial, time_budget
        self.features = features if isinstance(features, ComponentFeatures) else None
        self.learn_features = None if isinstance(features, ComponentFeatures) else features
        self.trial: PenaltyTrial | None = None

    def evaluate_grid(self, folds: Sequence[Fold]) -> tuple[list[Fold], dict[GridPoint, list[TrialOutcome]]]:
        """Return the folds that were completed within the time budget, and each grid point's outcomes on them."""
        grid, completed, results = self.plan.grid, [], defaultdict(list)
        fit_count = len(folds) + (len(folds) > 1)  # Cross-validation ends with one more fit, to all the rows.
        multipliers = grid.penalty_multipliers if self.plan.penalty is None else (1.0,)
        # With few rows one fold leaves cores idle, so without a deadline the folds learn their features in parallel.
        row_count, width = self.data.matrix.shape
        max_bytes = min(MAX_PARALLEL_FOLD_BYTES, self.plan.memory >> 8)
        is_small = row_count <= MAX_PARALLEL_FOLD_ROWS and 4 * row_count * width <= max_bytes  # Centres are dense.
        is_parallel = self.time_budget.seconds is None and len(folds) > 1 and is_small
        learned = (map_in_order if is_parallel else map)(
            lambda index: self._learn_within_budget(self.data.hold_out_fold(folds[index]), (index + 0.4) / fit_count),
            range(len(folds)),
        )
        for index, fold in enumerate(folds):
            if index and self.time_budget.has_elapsed(1 - 1 / fit_count):
                break
            data, end_fraction = self.data.hold_out_fold(fold), (index + 0.7) / fit_count
            self._load_next_features(learned)
            for gamma in grid.gamma_multipliers:
                self._prepare_trial(gamma)
                assert self.trial is not None
                weight = data.training_weights.sum()
                penalties = {multiplier: self._get_penalty(multiplier, weight) for multiplier in multipliers}
                deadline = self.time_budget.get_deadline(end_fraction)
                outcomes = self.trial.evaluate_penalties(data, fold, penalties, grid.centre_fractions, deadline)
                for (penalty, fraction), outcome in outcomes.items():
                    results[GridPoint(gamma, penalty, fraction)].append(outcome)
                if self.time_budget.has_elapsed(end_fraction):
                    break
            completed.append(fold)
        return completed, {point: values for point, values in results.items() if len(values) == len(completed)}

    def refit_predictor(self, point: GridPoint, folds: Sequence[Fold]) -> Predictor:
        """Return the predictor for `point`, fitted to the entire sample."""
        if len(folds) > 1 or folds[0].is_backtest:
            self._load_next_features(map(self._learn_within_budget, [self.data], [0.9]))
        data = self.data if self._prepare_trial(point.gamma_multiplier) else self.data.hold_out_fold(folds[-1])
        assert self.trial is not None
        sample_weight = float(data.weights.sum())
        total_weight, multiplier = data.input_weight or sample_weight, point.penalty_multiplier
        predictor = self.trial.fit_sample(data, self._get_penalty(multiplier, sample_weight), point.centre_fraction)
        total_penalty, plan, features = self._get_penalty(multiplier, total_weight), self.plan, predictor.features
        penalty = plan.penalty or total_penalty / total_weight
        encoders = features.describe_encoders()
        description = HeadDescription(plan.scale, features.centre_count, encoders, plan.loss, penalty)
        solver = self.trial.solver if data.input_weight else None
        self.trial = None
        return replace(predictor, description=description, solver=solver, total_penalty=total_penalty)

    def _get_penalty(self, multiplier: float, weight: float) -> float:
        """Return the penalty relative to the loss summed over rows of total `weight`."""
        assert self.trial is not None
        return multiplier * self.trial.base_penalty if self.plan.penalty is None else self.plan.penalty * weight

    def _learn_within_budget(self, data: TrainingData, budget_fraction: float) -> ComponentFeatures:
        """Return the features learned before `budget_fraction` of the time budget has elapsed."""
        assert self.learn_features is not None
        return self.learn_features(data, self.time_budget.get_deadline(budget_fraction))

    def _load_next_features(self, learned: Iterator[ComponentFeatures]) -> None:
        """Take the next learned features, if any, after freeing the last trial's matrices."""
        if self.learn_features:
            self.trial = None
            self.features = next(learned)

    def _prepare_trial(self, gamma_multiplier: float) -> bool:
        """Create a trial unless the last one can be reused. Return whether it is new."""
        assert self.features is not None
        if self.trial and len(self.plan.grid.gamma_multipliers) == 1:
            return False
        self.trial = None  # This frees its matrices before the next are made.
        self.trial = self.make_trial(self.features.scale_gamma(gamma_multiplier), self.data)
        return True
