"""The settings of a fit. A value of None is chosen automatically."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sofia_py.evaluation.threshold_objective import parse_threshold_objective
from sofia_py.features.encoders import ENCODERS
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.validation import COUNT, POSITIVE, NumberRange, declare_flag, validate_flags

TASKS = ("auto", "classify", "regress")
CLASS_LOSSES = ("squared-hinge", "logistic")
LOG_LINK_LOSSES = ("poisson", "gamma", "tweedie")
OBJECTIVE_LOSSES = (*LOG_LINK_LOSSES, "quantile")  # These choose what a regression predicts, and keep the stack.
LOSSES = ("squared", *CLASS_LOSSES, *OBJECTIVE_LOSSES)
_VW_LOSSES = ("squared", "logistic", "poisson", "quantile")
SCALES = ("none", "standard", "rank")
KERNEL_ENCODERS = ("rbf", "laplacian")  # The encoders that have a gamma.


def validate_loss_parameters(loss: str | None, task: str, tweedie_power: float | None, quantile: float | None) -> None:
    """Raise `SettingError` if `loss` conflicts with `task`, or a parameter is out of range or for another loss."""
    if loss in {"regress": CLASS_LOSSES, "classify": OBJECTIVE_LOSSES}.get(task, ()):
        expected = "classification" if task == "regress" else "regression"
        raise SettingError(f"{mark_setting('loss')} {loss} requires {expected}, got {mark_setting('task')} {task}")
    if tweedie_power is not None and tweedie_power not in NumberRange(1, 2):
        raise SettingError(f"{mark_setting('tweedie_power')} must be from 1 to 2, got {tweedie_power!r:.40}")
    if quantile is not None and not (quantile in NumberRange(0, 1) and 0 < quantile < 1):
        raise SettingError(f"{mark_setting('quantile')} must be between 0 and 1, such as 0.9, got {quantile!r:.40}")
    for name, value, required in ("tweedie_power", tweedie_power, "tweedie"), ("quantile", quantile, "quantile"):
        if value is not None and loss != required:
            raise SettingError(f"{mark_setting(name)} {value:g} requires {mark_setting('loss')} {required}")


class BacktestWindow(NamedTuple):
    """The half-open time ranges on which a backtest trains and validates."""

    training_start: float
    training_end: float
    validation_start: float
    validation_end: float


@dataclass(frozen=True)
class FitSettings:
    task: str = declare_flag(TASKS, "auto")
    encoder: str | None = declare_flag((*ENCODERS.names, "none"), None)  # "none" fits the head to the columns.
    k: int | None = declare_flag(COUNT, None)
    gamma: float | None = declare_flag(POSITIVE, None)
    loss: str | None = declare_flag(LOSSES, None)
    tweedie_power: float | None = None
    quantile: float | None = None
    # Columns: a table's names or positions, or otherwise feature numbers.
    exposure: str | None = None
    increasing: tuple[str, ...] = ()
    decreasing: tuple[str, ...] = ()
    penalty: float | None = declare_flag(POSITIVE, None)  # The objective is the mean loss + penalty / 2 · ‖w‖².
    scale: str | None = declare_flag(SCALES, None)
    folds: int | None = declare_flag(NumberRange(2, 100, is_integer=True), None)
    windows: tuple[BacktestWindow, ...] = ()  # Explicit backtests, latest first, for rows with times.
    aim: str | None = None  # The objective of the decision threshold; see `parse_threshold_objective`.
    positive: str | None = None  # The positive class for the threshold, precision and recall.
    class_weight: str | None = declare_flag(("balanced",), None)
    time_budget: float | None = None  # In seconds.
    memory: int = 1 << 30
    seed: int = 0
    for_vw: bool = False
    # True allows single rows in the model. None allows only hashes of rare categories and words, and False not those.
    stored_rows: bool | None = None

    @property
    def fixed_choices(self) -> list[str]:
        """The names of the explicit settings that specify one component, and so disable the stack."""
        names = "encoder", "k", "gamma", "loss", "penalty", "scale"
        return [name for name in names if getattr(self, name) not in (None, *OBJECTIVE_LOSSES)]

    def deduct_elapsed_time(self, seconds: float) -> FitSettings:
        """Return the settings with the time budget reduced by `seconds`."""
        return self if self.time_budget is None else replace(self, time_budget=max(0, self.time_budget - seconds))

    def validate(self, has_validation: bool = False) -> None:
        """Raise `SettingError` if a value is out of range or two settings conflict."""
        validate_flags(self)
        if self.for_vw and self.stored_rows is False:
            raise SettingError(f"{mark_setting('no_stored_rows')} does not apply to {mark_setting('for_vw')}")
        if has_validation and self.folds:
            raise SettingError(
                f"{mark_setting('folds')} {self.folds} cannot be combined with {mark_setting('validation')}"
            )
        for name, supported in ("encoder", KERNEL_ENCODERS), ("loss", _VW_LOSSES), ("penalty", ()), ("exposure", ()):
            if self.for_vw and (value := getattr(self, name)) not in (None, *supported):
                raise SettingError(f"{mark_setting(name)} {value} does not apply to {mark_setting('for_vw')}")
        if self.aim is not None:
            parse_threshold_objective(self.aim)
        if self.gamma is not None and self.encoder not in (None, *KERNEL_ENCODERS):
            encoder = f"{mark_setting('encoder')} {self.encoder}"
            raise SettingError(f"{mark_setting('gamma')} does not apply to {encoder}; expected rbf or laplacian")
        if self.k is not None and self.encoder == "none":
            raise SettingError(f"{mark_setting('k')} does not apply to {mark_setting('encoder')} none")
        validate_loss_parameters(self.loss, self.task, self.tweedie_power, self.quantile)
        if self.exposure is not None and self.loss not in LOG_LINK_LOSSES:
            raise SettingError(f"{mark_setting('exposure')} requires {mark_setting('loss')} poisson, gamma or tweedie")
        conflicts = ["for_vw"] if self.for_vw else self.fixed_choices
        for name in "increasing", "decreasing":
            if getattr(self, name) and conflicts:
                raise SettingError(f"{mark_setting(name)} cannot be combined with {mark_setting(conflicts[0])}")
