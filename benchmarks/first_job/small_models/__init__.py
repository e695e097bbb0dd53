"""The tutorial MLP and MNIST 784-10 as a new service's first job, beside scikit-learn, JAX and onnxruntime-training.

onnxfit's time runs from the first byte of the request to the downloaded model. A peer's runs from the files of the
model and the data to the trained weights on disk, in a new process that has done its imports.
"""


def comparisons(folder, rounds):
    # Not at the top: the peers' processes import this package too, and one of them has no onnxfit.
    from benchmarks.first_job.small_models.race import race

    return race(folder, rounds)
