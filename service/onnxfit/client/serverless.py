"""Retraining in one call, on a private service that lasts only as long as that."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnxfit.client.local import LocalService

if TYPE_CHECKING:
    from onnxfit.client.data_sources import DataSource
    from onnxfit.client.model_sources import ModelSource
    from onnxfit.client.results import Fitted
    from onnxfit.client.staging import FileSource


def fit(
    model: "ModelSource",
    data: "DataSource",
    *,
    validation_data: "DataSource | None" = None,
    preserve_data: "DataSource | None" = None,
    tokenizer: "FileSource | None" = None,
    upload_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **spec: Any,
) -> "Fitted":
    """Retrain a model on this machine, with no server. The keywords are the fields of the job spec.

    Args:
        model: A file or its folder, bytes, an `onnx.ModelProto` or an earlier result. It is left as it is.
        data: A path, a data frame, records, a dict of arrays, a tuple `(features, target)`, or a list of these.
        validation_data: Data to validate on, instead of rows that are held out of `data`.
        preserve_data: Old rows that the model should stay good on.
        tokenizer: The model's `tokenizer.json`, or a folder with that and its configs, if they are not beside it.
        upload_options: How to read a table's file, such as `{"sheet": "2026"}`.
        progress: Whether to show a progress bar.

    Raises:
        InvalidInput: The model, the data or the spec was refused.
        JobFailed: Training diverged, or missed what `require` asks.
    """
    with LocalService("jobs") as service:
        from onnxfit.client.client import Client, local_client  # while the service starts

        with local_client(Client, service, None, progress) as client:
            return client.fit(
                model,
                data,
                validation_data=validation_data,
                preserve_data=preserve_data,
                tokenizer=tokenizer,
                upload_options=upload_options,
                **spec,
            )
