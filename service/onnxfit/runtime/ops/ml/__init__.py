"""The operators of `ai.onnx.ml`, which scikit-learn's and other estimators are exported to."""
