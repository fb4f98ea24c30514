"""`sofia-dict` and `sofia-map` as a scikit-learn transformer."""

from typing import Any, Self

from sofia_py.api.arguments import ignore_float_errors
from sofia_py.api.model import Model
from sofia_py.dictionary.trainers.base import create_trainer
from sofia_py.dictionary.training import train_dictionary_model
from sofia_py.features.preprocessing import PreprocessingPlan
from sofia_py.sklearn.base import DEFAULT_MEMORY_BYTES, SofiaTransformer

_ENCODER_PARAMETERS = "encoder", "gamma", "alpha", "nonzeros", "l1_penalty"
_MAPPING_PARAMETERS = *_ENCODER_PARAMETERS, "threshold", "top_k", "split", "shrink", "unit_length", "keep_columns"
_PARAMETER_BY_SETTING = {"k": "n_components", "nonzeros": "train_nonzeros", "lambda_": "train_l1_penalty"}


class SofiaDictionary(SofiaTransformer):
    """A transformer that trains a dictionary and encodes rows with it. Fitting sets `model_`.

    The parameters are the flags of `sofia-dict` and, from `encoder` to `keep_columns`, of `sofia-map`. `n_components`
    is `--k`: by default 100, or a quarter of the row count if that is less. `l1_penalty` is `--lambda`.
    `train_nonzeros` and `train_l1_penalty` are `--nonzeros` and `--lambda` of `sofia-dict`. `auto_scale=False` is
    `--no-auto-scale`.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        method: str = "kmeans",
        train_nonzeros: int | None = None,
        train_l1_penalty: float | None = None,
        activation: float | None = None,
        iterations: int | None = None,
        standardize: bool = False,
        normalize_rows: bool = False,
        normalize_epsilon: float = PreprocessingPlan.normalize_epsilon,
        whiten: bool = False,
        whiten_epsilon: float = PreprocessingPlan.whiten_epsilon,
        unit_rows: bool = False,
        auto_scale: bool = True,
        encoder: str | None = None,
        gamma: float | None = None,
        alpha: float | None = None,
        nonzeros: int | None = None,
        l1_penalty: float | None = None,
        threshold: float | None = None,
        top_k: int | None = None,
        split: bool = True,
        shrink: bool | None = None,
        unit_length: bool | None = None,
        keep_columns: bool | None = None,
        sparse_output: bool = False,
        memory: int = DEFAULT_MEMORY_BYTES,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.train_nonzeros = train_nonzeros
        self.train_l1_penalty = train_l1_penalty
        self.activation = activation
        self.iterations = iterations
        self.standardize = standardize
        self.normalize_rows = normalize_rows
        self.normalize_epsilon = normalize_epsilon
        self.whiten = whiten
        self.whiten_epsilon = whiten_epsilon
        self.unit_rows = unit_rows
        self.auto_scale = auto_scale
        self.encoder = encoder
        self.gamma = gamma
        self.alpha = alpha
        self.nonzeros = nonzeros
        self.l1_penalty = l1_penalty
        self.threshold = threshold
        self.top_k = top_k
        self.split = split
        self.shrink = shrink
        self.unit_length = unit_length
        self.keep_columns = keep_columns
        self.sparse_output = sparse_output
        self.memory = memory
        self.threads = threads
        self.random_state = random_state

    @ignore_float_errors
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the preprocessing and the dictionary to `X` of shape (n, d), and return the estimator."""
        parameters = self._validate_parameters()
        X = self._validate_fit_input(X, ensure_min_samples=2 if parameters.standardize or parameters.whiten else 1)
        plan = PreprocessingPlan(
            standardize=parameters.standardize,
            normalize_rows=parameters.normalize_rows,
            whiten=parameters.whiten,
            unit_rows=parameters.unit_rows,
            auto_scale=parameters.auto_scale,
            normalize_epsilon=parameters.normalize_epsilon,
            whiten_epsilon=parameters.whiten_epsilon,
        )
        with self._open_training_source(X, None, None, **_PARAMETER_BY_SETTING) as source:
            trainer = create_trainer(
                parameters.method,
                parameters.n_components or max(1, min(100, X.shape[0] // 4)),
                nonzeros=parameters.train_nonzeros,
                lambda_=parameters.train_l1_penalty,
                activation=parameters.activation,
                iterations=parameters.iterations,
            )
            model = Model(train_dictionary_model(source, trainer, plan, parameters.memory, parameters.random_state))
        encoder_settings = {name: getattr(parameters, name) for name in _MAPPING_PARAMETERS}
        self._set_trained_model(model.with_encoder(**encoder_settings)._stored_model)
        return self

    def transform(self, X: Any) -> Any:
        """Return the float32 features, of shape (n, features): an array, or a CSR array if `sparse_output`."""
        X = self._validate_predict_input(X)
        return self.model_.transform(X, sparse_output=self.sparse_output)

    def _set_model(self, model: Model) -> None:
        self._n_features_out = model._mapping_model.width
        self.model_ = model
