"""The size thresholds of fitting and evaluation: which row, column and class counts get which method.

`fitting/plan.py` derives a plan from most of them. A method's own constants, such as priors, are defined beside it.
"""

# Validation folds.
DEFAULT_FOLD_COUNT = 5
HOLDOUT_STRIDE = 7  # Leaves enough training rows that their best settings also suit the full input.
MAX_HELD_OUT_ROWS = 10_000  # More would hardly make a score more precise.
MIN_HOLDOUT_SPLIT_ROWS = 1000  # With fewer rows, a single held-out fold is too noisy.
# A regression needs more rows, so that each tail of a 90% interval rests on ten held-out errors.
MIN_REGRESSION_SPLIT_ROWS, MAX_CLASS_LIKE_LABELS = 1400, 20
# A decision threshold should rest on twenty rows of the rarer class, unless cross-validation would take long.
RARE_CLASS_ROWS, MAX_RARE_CLASS_FOLD_ROWS = 140, 10_000
MAX_PARALLEL_FOLD_ROWS = 10_000  # Each concurrent fold copies the rows.
MAX_PARALLEL_FOLD_BYTES = 4 << 20  # Each concurrent fold holds several copies of the rows.
MIN_HOLDOUT_SPLIT_GROUPS = 35  # With fewer groups, one fold cannot estimate the variation between them.
# From this many groups, the size of a bin is its number of groups. With fewer, too few bins would have five.
MIN_COUNTED_GROUPS = 200
MIN_MEAN_GROUP_ROWS = 2  # Smaller groups are nearly independent rows.

# The tuning sample.
MAX_TUNING_ROWS = 40_000  # Enough to choose a metric and a penalty.
# Feature crosses and neighbours come from the sample alone, so they gain from more.
MAX_STACK_ROWS = 250_000
SKETCH_ROWS = 4096  # Enough to estimate a quantile or a variance.
MAX_SCREENING_ROWS = 10_000  # Univariate screening only has to rank the columns roughly.

# Linear heads.
MAX_GRAM_COLUMNS = 2048  # With more features, a few passes of L-BFGS cost less than the Gram matrix.
GRAM_BYTES_PER_PAIR = 32  # A pair of features has an entry in the Gram matrix, its factor and the penalty.
GRAM_OPERATIONS_PER_SECOND = 2e10  # The multiplication rate that a time budget assumes.
FACTORISATION_ROWS = 4000  # Factorising the Gram matrix for a few penalties costs as much as this many rows.
MAX_FULL_SEARCH_FEATURES = 256  # Up to this width a solve is cheap enough to try every penalty.

# The kernel component.
MAX_METRIC_COLUMNS = 2048  # A learned metric makes rows dense, and has parameters for each column.
MAX_METRIC_COLUMNS_PER_ROW = 2  # With more, there are too few rows to estimate a scale per column.
# Wider rows get a linear model of all their columns, and a metric on one for every four rows, within these bounds.
MIN_SCREENED_COLUMNS, MAX_SCREENED_COLUMNS = 64, 512
MAX_MIXED_COLUMNS = 64  # A wider mixing matrix has more entries than the batches can estimate.
MAX_ONE_HOT_LEVELS = 4  # A category with more levels is target-encoded.
MAX_TARGET_ENCODINGS = 3  # The means of more classes are reduced to this many principal components.
MIN_METRIC_STEPS, ROWS_PER_METRIC_STEP = 50, 13  # Small inputs need fewer steps of metric learning.
# (maximum steps, batch size); a step costs the cube of the batch size. The quick budget is for the pilot model
# and for cross-validation folds, whose kernels only score the held-out rows and are then discarded.
FULL_METRIC_BUDGET, QUICK_METRIC_BUDGET = (150, 384), (25, 128)
SMALL_METRIC_BATCH, MAX_SMALL_BATCH_ROWS = 256, 1400  # On so few rows a larger batch gains nothing.
MAX_METRIC_LIKELIHOOD_ROWS = 20_000  # Caps the weight of the likelihood against the metric's priors.
METRIC_ROWS_PER_GROUP = 2  # On average, unless that leaves fewer than SKETCH_ROWS.
METRIC_POOL_VALUES = 1 << 20  # Searching this many values for a batch of neighbours costs less than a step.
PILOT_CENTRES, PILOT_ROWS = 400, 6000  # Enough to compare target transforms.
MAX_KERNEL_CENTRES = 3000  # The Gram matrix costs centres² operations per row.
# In a stack, centres² × rows is capped, down to this many centres, because the neighbours add the detail.
MAX_STACK_SOLVER_PASSES = 100  # For a head under a deviance or the pinball loss.
MAX_GRAM_OPERATIONS, MIN_STACK_CENTRES = 1.5e10, 700
MAX_STACK_CENTRE_VALUES = 80_000  # The cap on centres × columns, which is the cost of a prediction.
MAX_NON_KERNEL_CENTRES, ROWS_PER_CENTRE = 1000, 4  # Other encoders overfit with more centres.
# Centres only have to cover the rows, so k-means runs on a few rows for each.
KMEANS_ROWS_PER_CENTRE, MIN_KMEANS_ROWS = 8, 4096

# The neighbours component.
NEIGHBOUR_COUNT = 23  # With 39 the loss is about 0.2% lower, but their system takes three times as long.
CANDIDATES_PER_NEIGHBOUR = 20  # The search looks at this many rows for each neighbour.
MAX_NEIGHBOUR_DIMENSIONS = 32  # The model stores this many principal components of each training row.
# Without stored rows, it has fewer reference points than rows, and at most this many coordinates and residuals.
BLENDS_PER_ROW, MAX_BLEND_VALUES = 0.5, 600_000

# The additive component, whose cost grows with the columns and with rows × outputs × bags.
MAX_ADDITIVE_COLUMNS, MAX_ADDITIVE_OUTPUTS, MAX_ADDITIVE_SCORES, MAX_BAGS = 100, 32, 300_000, 4
MAX_GROUP_BAGS = 16  # A bag of one row per group is small, and each draws other rows.
MAX_ADDITIVE_VALUES = 1_000_000  # Keys and effects that a model without stored rows keeps, at four bytes each.
MAX_ADDITIVE_ROUNDS = 20  # Each round adds feature crosses. Most fits stop sooner.
# Stream only if the input is this many times the sample, since streaming disables bagging and count encoding.
ADDITIVE_STREAMING_RATIO = 1.3
BINNINGS_PER_COLUMN, TYPICAL_CROSS_COUNT = 12, 400  # Typical counts in a finished bag, to estimate its memory.
EFFECT_BYTES, STREAMED_EFFECT_BYTES = 16, 200  # An effect has a key, a mask and a copy, or the history of L-BFGS.
PRECONDITIONER_VALUES = 1 << 22  # The streamed fit estimates its Hessian from this many values.

# Stacking.
MAX_STACKING_SCORES = 1 << 17  # Enough to estimate a few weights.
MAX_CLASS_OFFSETS = 32  # With more classes, each has too few held-out rows to estimate its own offset.

# The linear baseline. More rows would hardly move its weights.
BASELINE_ROWS, BASELINE_ROWS_PER_LEVEL, MAX_BASELINE_SCORES = 20_000, 20, 1_000_000
BASELINE_BATCH_BYTES = 1 << 24  # A batch of rows is copied several times, as doubles.

# Warnings.
MAX_CHECKED_COLUMNS, MAX_CHECKED_VALUES = 512, 400_000  # Sorting more would noticeably slow a fit.
MIN_CHECKED_ROWS = 30  # Among fewer rows, some column predicts the label by chance.
# A category with this many levels may identify customers or sites, of which new ones will appear.
MIN_GROUP_LIKE_LEVELS = 20
SMALL_CLASS_ROWS = 10  # The recall on this many rows has a standard error of about 0.15.

# Prediction intervals.
# With these many columns and reference points, an interval costs under a thirtieth of a prediction.
MAX_INTERVAL_COLUMNS, INTERVAL_REFERENCE_POINTS = 32, 256
INTERVAL_RANKING_ROWS = 1000  # Enough to rank the columns by their effect on the prediction.
MAX_INTERVAL_BINS, ROWS_PER_INTERVAL_BIN = 16, 50  # The size of errors is estimated in each bin of a column.
INTERVAL_REFIT_ROWS = 300  # Enough to estimate how much the errors fall when the held-out rows join the fit.

# Permutation importance makes this many predictions: a few hundredths of a second's worth, or more for a report.
QUICK_IMPORTANCE_ROWS, THOROUGH_IMPORTANCE_ROWS = 3000, 40_000
MAX_RANKED_COLUMNS = 2048  # Importances are kept for this many columns.
MIN_SHUFFLED_ROWS, MAX_SHUFFLED_ROWS = 16, 1000  # Each column gets a number of rows between these.

# Free text.
MAX_TEXT_SCORES = 100  # A text column gives one score per class, up to this many. Each costs a solve and a column.
MAX_PENALTY_OUTPUTS = 4  # The text penalty is chosen on about this many classes.

# Fits with a time column.
# Each backtest validates on a seventh of the rows, unless together they would exceed the fraction.
DEFAULT_BACKTEST_COUNT, MAX_BACKTESTED_FRACTION = 3, 0.6
# A backtest trained on fewer rows is not representative of the full fit.
MIN_BACKTEST_TRAINING_ROWS, MIN_BACKTEST_TRAINING_FRACTION = 20, 0.2
# The kernel is fitted eight times, and more centres than these add little for later rows.
MAX_BACKTESTED_CENTRES = 700
METRIC_PERIODS = 10  # Metric learning leaves out one of this many time periods, instead of one row.
TREND_KNOTS, COVARIATE_KNOTS = 32, 13  # The second is per numeric covariate.
ROWS_PER_COVARIATE_KNOT = 25  # With fewer rows per knot, a covariate's spline would absorb the trend.
# The trend is a rough model that is fitted once for each backtest, so its size is capped.
MAX_TREND_ROWS, MAX_TREND_COLUMNS, MAX_TREND_LEVELS, MAX_SERIES = 50_000, 24, 64, 2000
MIN_SERIES_PERIODS = 5  # A series that occurs in fewer periods gets no separate trend.
MAX_LIKELIHOOD_SERIES = 24  # Enough to estimate the variances that all series share.
