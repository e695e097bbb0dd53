"""Runs of a job that leave no trace in it: the trials that choose what is `auto`, and the folds that measure it."""
