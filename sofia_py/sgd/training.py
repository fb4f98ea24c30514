"""The training loop: sample the rows, then run the iterations in batches, and check convergence."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.io.source import Source
from sofia_py.rows.block import Rows, validate_label_span
from sofia_py.runtime.errors import SettingError, SofiaError, format_memory_requirement, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Doubles, Ints
from sofia_py.runtime.progress import log, track_progress
from sofia_py.sgd.settings import DEFAULT_ITERATIONS, HINGE, LOGISTIC, ROMMA, ROMMA_RADIUS, SgdSettings
from sofia_py.sgd.update import (
    BYTES_PER_TERM,
    BYTES_PER_WEIGHT,
    NO_ROW,
    SgdLearner,
    StepSampler,
    count_row_terms,
    make_step_sampler,
)
from sofia_py.sgd.weights import BIAS_CONFLICT_MESSAGE, SgdModel

_BATCH_STEPS, _BATCH_TERMS = 1 << 14, 1 << 23  # Small batches keep Ctrl-C responsive.
_MIN_WEIGHT_MEMORY_BYTES = 1 << 24  # Always available to the weights, since a small --memory is meant for the rows.
_CONVERGENCE_CHECK_STEPS = 2000  # The convergence check estimates the objective from this many draws.
# Unless the user sets the iterations, they grow tenfold until convergence, within these limits on steps and terms.
_MAX_ITERATIONS, _MAX_TERMS = 10_000_000, 2e9
_WEIGHT_SCALES = np.append(0, 2.0 ** np.arange(-40, 11))
_MAX_EXCESS_FRACTION = 0.25  # The tolerated excess over the best rescaling, as a fraction of the objective at zero.
# Weights have not converged if this many runs of a few more steps change the margins by this fraction of the targets.
_PROBE_COUNT, _PROBE_STEPS, _MAX_MARGIN_CHANGE = 4, 250, 0.5
_BOUNDARY_FRACTION = 0.9  # Weights that projection constrains stay above this fraction of the ball's squared radius.


def train_sgd(
    source: Source,
    settings: SgdSettings,
    start: SgdModel,
    memory: int,
    seed: int,
    validate_model: Callable[[SgdModel], object] = lambda _: None,
) -> SgdModel:
    """Return a model trained from `start`. `validate_model` is called on the widened model before training.

    If it does not converge, raise SofiaError, or only warn if `settings.iterations` is set.
    """
    if settings.has_weight_decay and settings.schedule == "pegasos" and settings.iterations != 0 and start.values.any():
        schedule, model_in = mark_setting("schedule"), mark_setting("model_in")
        raise SettingError(
            f"the first step of {schedule} pegasos zeroes the weights of {model_in}; "
            f"pass {schedule} constant to continue from them, or omit {model_in} to train from zero"
        )
    sample = source.draw_sample(memory, seed, by_query=settings.is_ranking)
    rows, hashed = sample.rows, start.hash_bits > 0
    _check_memory(start.width if hashed else len(sample.columns), 0, memory)
    model = start.add_features(sample.columns.ids)
    validate_model(model)
    matrix = model.build_matrix(rows)
    if 0 in sample.columns.ids[:1]:
        raise SofiaError(f"{source.name}: {BIAS_CONFLICT_MESSAGE}")
    term_counts = count_row_terms(matrix, hashed)
    _check_memory(len(model.values) * hashed, int(term_counts.max()), memory)

    labels = _get_valid_labels(rows)
    name = source.name if sample.is_complete else f"{source.name}, as sampled within {mark_setting('memory')}"
    if settings.is_regression:  # These learners do not centre the labels, so their span starts at 0.
        validate_label_span(float(np.abs(labels).max()), source.name)
    sample_steps = make_step_sampler(labels, rows.hash_queries(), settings, name, rows.weights)
    if not (settings.is_regression or settings.is_ranking) and (label_count := len(np.unique(labels))) > 2:
        raise SofiaError(
            f"{name}: expected 2 classes, got {label_count} distinct labels; relabel them -1 and 1, use "
            f"{mark_setting('loop')} rank for grades, or use sofia-fit for more classes"
        )
    if not (settings.is_regression or settings.loop in ("rank", "query-norm-rank") or (abs(labels) == 1).all()):
        log.info(
            "labels above 0 are mapped to 1 and all others to -1%s", ", except in pairs" if settings.is_ranking else ""
        )
    learner = SgdLearner(matrix, model.values, settings, model.bias, hashed)
    rng = np.random.default_rng(seed)
    batch_iterations = int(np.clip(_BATCH_TERMS // term_counts.mean(), 1, _BATCH_STEPS))
    max_iterations = min(_MAX_ITERATIONS, _MAX_TERMS / term_counts.mean())

    def run_iterations(start: int, stop: int) -> SgdModel:
        _run_batches(learner, labels, sample_steps, rng, range(start, stop, batch_iterations))
        return replace(model, values=_get_finite_weights(learner).astype(np.float32), iteration_count=stop)

    completed, stop = 0, DEFAULT_ITERATIONS if settings.iterations is None else settings.iterations
    while True:
        model = run_iterations(completed, stop)
        draws = sample_steps(rng, min(stop, _CONVERGENCE_CHECK_STEPS))
        later_models = (run_iterations(stop, stop + _PROBE_STEPS) for _ in range(_PROBE_COUNT))
        problem = _diagnose_convergence(model, later_models, rows, draws, settings) if stop else None
        if problem is None:
            return model
        message = f"training did not converge in {stop} iterations: {problem}"
        if settings.iterations is not None:
            log.warning("%s", message)
            return model
        completed, stop = stop, 10 * stop
        if stop > max_iterations or not settings.has_weight_decay:
            raise SofiaError(message)


def _run_batches(
    learner: SgdLearner, labels: Doubles, sample_steps: StepSampler, rng: np.random.Generator, batch_starts: range
) -> None:
    """Run the zero-based iterations from `batch_starts.start` to its `stop`, unless the weights overflow."""
    with track_progress("training", batch_starts.stop - batch_starts.start) as advance:
        for start in batch_starts:
            count = min(batch_starts.step, batch_starts.stop - start)
            first_rows, second_rows = sample_steps(rng, count)
            rates = compute_learning_rates(learner.settings, np.arange(start + 1.0, start + 1 + count))
            targets = compute_step_targets(labels, first_rows, second_rows, learner.settings)
            learner.run_steps(first_rows, second_rows, targets, rates.repeat(len(first_rows) // count))
            advance(count)
            if not np.isfinite(learner.get_squared_norm()):
                break


def _diagnose_convergence(
    model: SgdModel, later_models: Iterable[SgdModel], rows: Rows, draws: tuple[Ints, Ints], settings: SgdSettings
) -> str | None:
    """Return the evidence that `model` is far from the optimum, with a remedy, or None if there is none.

    `later_models` are those after a few more steps. `draws` are new pairs of row indices from the step sampler.
    """
    squared_norm = np.square(model.values, dtype=np.float64).sum()
    if settings.update_rule == ROMMA and squared_norm > ROMMA_RADIUS**2 / 2:
        return f"romma diverged, as the rows are not linearly separable; try {mark_setting('learner')} pegasos"
    if not settings.has_weight_decay:  # The other learners have no objective.
        return None
    margins, targets = _compute_step_margins(model, rows, *draws), compute_step_targets(rows.labels, *draws, settings)
    scores = np.outer(_WEIGHT_SCALES, margins)
    if settings.update_rule == HINGE:
        losses = np.maximum(0, 1 - targets * scores)
    elif settings.update_rule == LOGISTIC:
        losses = np.logaddexp(0, -targets * scores)
    else:
        losses = (scores - targets) ** 2 / 2
    objectives = losses.mean(axis=1) + settings.lambda_ * (_WEIGHT_SCALES**2 * squared_norm / 2)
    [objective], min_objective = objectives[_WEIGHT_SCALES == 1], objectives.min()
    tolerance, label_rms = _MAX_EXCESS_FRACTION * objectives[0], np.sqrt(np.mean(targets**2))
    # The ball of radius 1/√λ is sure to hold the minimum only if the labels' root mean square is at most 1.
    is_constrained = settings.is_regression and label_rms > 1 and settings.lambda_ * squared_norm > _BOUNDARY_FRACTION
    if is_constrained and objective < objectives[0] + tolerance:
        return (
            f"{mark_setting('lambda_')} bounds the weights for labels of RMS 1, but their RMS is {label_rms:.3g}; "
            "scale the labels down"
        )
    remedy = f"scale the features, or raise {mark_setting('lambda_')} or {mark_setting('iterations')}"
    if objective > min_objective + tolerance:
        return f"the objective is {objective:.3g}, but rescaled weights reach {min_objective:.3g}; {remedy}"
    if objective > tolerance:  # The optimum is not negative, so a smaller objective is close enough to it.
        first_rows, second_rows = (indices[:_PROBE_STEPS] for indices in draws)
        later_margins = [_compute_step_margins(later, rows, first_rows, second_rows) for later in later_models]
        change = np.sqrt(np.mean(np.square(later_margins - margins[:_PROBE_STEPS])))
        if change > _MAX_MARGIN_CHANGE * label_rms:
            return f"a few more steps change the predictions by {change:.3g}; {remedy}"
    return None


def _compute_step_margins(model: SgdModel, rows: Rows, first_rows: Ints, second_rows: Ints) -> Doubles:
    """Return the margin of each step's row, or of the difference of its pair."""
    sampled_rows, inverse = np.unique([first_rows, second_rows.clip(0)], return_inverse=True)
    first_margins, second_margins = model.compute_margins(rows[sampled_rows])[inverse].reshape(2, -1)
    return first_margins - np.where(second_rows == NO_ROW, 0, second_margins)


def compute_learning_rates(settings: SgdSettings, iterations: Doubles) -> Doubles:
    """Return the learning rate for each of the 1-based `iterations`."""
    if settings.schedule == "pegasos":
        with np.errstate(all="ignore"):  # λ may be 0 for the learners that have no rate.
            return 1 / (settings.lambda_ * iterations)
    return 10 / (iterations + 10) if settings.schedule == "basic" else np.full(len(iterations), 0.02)


def compute_step_targets(labels: Doubles, first_rows: Ints, second_rows: Ints, settings: SgdSettings) -> Doubles:
    """Return each step's target, from its row's label or from the difference of its pair's labels."""
    return _labels_to_targets(labels[first_rows] - np.where(second_rows == NO_ROW, 0, labels[second_rows]), settings)


def compute_hinge_objective(source: Source, model: SgdModel, settings: SgdSettings) -> float:
    """Return the weighted mean hinge loss over all rows, plus λ/2 · ‖w‖²."""
    loss, count = source.sum_batches(partial(_sum_hinge_loss, model, settings), partial(np.zeros, 2))
    return float(loss / count + settings.lambda_ / 2 * np.square(model.values, dtype=np.float64).sum())


def _sum_hinge_loss(model: SgdModel, settings: SgdSettings, rows: Rows) -> Doubles:
    rows = rows.drop_zero_weights()
    losses = np.maximum(0, 1 - _labels_to_targets(_get_valid_labels(rows), settings) * model.compute_margins(rows))
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return np.array([(weights * losses).sum(), weights.sum()])


def _labels_to_targets(labels: Doubles, settings: SgdSettings) -> Doubles:
    return labels if settings.is_regression else 2.0 * (labels > 0) - 1


def _get_valid_labels(rows: Rows) -> Doubles:
    for row in np.flatnonzero(np.isnan(rows.labels))[:1].tolist():
        label = quote_token(rows.get_label_text(row))
        raise rows.make_line_error(row, f"a training label must be a single number, got {label}")
    return rows.labels


def _check_memory(weight_count: int, term_count: int, memory: int) -> None:
    required_bytes = weight_count * BYTES_PER_WEIGHT + term_count * BYTES_PER_TERM
    if required_bytes > max(memory, _MIN_WEIGHT_MEMORY_BYTES):
        subject = f"the {term_count} terms of the longest row" if term_count else f"{weight_count} weights"
        raise SofiaError(f"{subject} require {format_memory_requirement(required_bytes)}")


def _get_finite_weights(learner: SgdLearner) -> Doubles:
    with np.errstate(all="ignore"):
        weights = learner.get_weights()
    if not (np.abs(weights).max() <= FLOAT32_MAX and np.isfinite(learner.get_squared_norm())):
        raise SofiaError(f"the weights overflowed float32; scale the features down, or raise {mark_setting('lambda_')}")
    return weights
