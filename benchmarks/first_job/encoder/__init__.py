"""MiniLM with a new head, as a new service's first job on sentences of mixed lengths, beside `transformers`.

onnxfit's time runs from the first byte of the request to the downloaded model. The peer's runs from loading the model
to saving it, in a new process that has done its imports. Both start from the same weights, and see the same batches.
"""


def comparisons(folder, rounds):
    # Not at the top, or the peer's process would load onnxfit too.
    from benchmarks.first_job.encoder.race import race
    from benchmarks.first_job.encoder.sentences import labelled_sentences

    yield race("MiniLM on sentences of mixed lengths", labelled_sentences(), folder, rounds)
