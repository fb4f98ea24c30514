"""scikit-learn estimators built on the same code as the command-line tools. They need the `sklearn` extra."""

from sofia_py.sklearn.dictionary import SofiaDictionary
from sofia_py.sklearn.kmeans import SofiaKMeans
from sofia_py.sklearn.supervised import SofiaClassifier, SofiaRegressor

__all__ = ["SofiaClassifier", "SofiaDictionary", "SofiaKMeans", "SofiaRegressor"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickles refer to the public import path.
