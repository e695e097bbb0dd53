"""Tells a model's weights from the other numbers in its file.

`uses` follows each stored tensor to the nodes that compute with it. `constants` then guesses which of them were never
learned, from `patterns` in their values and from their `places` in the graph. `find` puts these together.
"""

from onnxfit.graph.weights.find import SHARED, Weight, find_weights, statistics_of, survey_weights

__all__ = ["SHARED", "Weight", "find_weights", "statistics_of", "survey_weights"]
