"""scikit-learn's estimator checks, with no expected failures."""

import pytest
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor

TRANSFORMERS = [
    SofiaKMeans(),
    SofiaDictionary(),
    SofiaDictionary(method="omp", iterations=5, whiten=True, sparse_output=True),
]
# The checks fit hundreds of times, and two folds halve the work.
PREDICTORS = [SofiaClassifier(cv=2), SofiaRegressor(cv=2)]
LINEAR_PREDICTORS = [SofiaClassifier(cv=2, encoder="none"), SofiaRegressor(cv=2, encoder="none")]


@pytest.mark.filterwarnings("ignore:n_clusters=.* exceeds the . distinct rows")
@parametrize_with_checks(TRANSFORMERS + LINEAR_PREDICTORS)
def test_transformers_and_linear_models_pass_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(PREDICTORS)
def test_default_predictors_pass_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", TRANSFORMERS + PREDICTORS, ids=repr)
def test_input_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("estimator", TRANSFORMERS[:2], ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
    ],
)
def test_output_feature_names_follow_scikit_learn(estimator, check):
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)
