"""Recognises the classical estimators in a graph: linear models, trees, SVMs, naive Bayes and their encoders."""
