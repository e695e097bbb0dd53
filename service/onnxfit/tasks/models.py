"""The tasks on a model alone: check it, draw it, compare it with its parent, and run it."""

from dataclasses import replace
from pathlib import Path

from onnxfit import __version__
from onnxfit.data.json_inputs import read_inputs
from onnxfit.data.json_outputs import write_outputs
from onnxfit.data.tokens import Tokenizer
from onnxfit.drawing.dot import to_dot
from onnxfit.drawing.svg import to_svg
from onnxfit.errors import InvalidInput, InvalidModel, first_line
from onnxfit.graph.configs import read_configs
from onnxfit.graph.files import OnnxFile, StoredModel, open_model
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.graph.upload.accept import accept_upload, check
from onnxfit.graph.upload.zips import unzip_companions
from onnxfit.graph.views.listing import listing_of
from onnxfit.graph.views.notation import read_for_display
from onnxfit.graph.views.picture import picture_of
from onnxfit.graph.weights import survey_weights
from onnxfit.graph.weights.changes import weight_change
from onnxfit.planning.findings import is_large
from onnxfit.planning.inputs.kinds.image_defaults import pixel_scaling
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.runtime import prediction
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.schemas.job_protocol import ModelFile, Survey
from onnxfit.schemas.resources import Changes
from onnxfit.schemas.tasks import CompareModels, DrawModel, InspectModel, InspectTokenizer, Predict


@InspectModel.implementation
def inspect_model(task: InspectModel) -> ModelFile:
    """Check an uploaded model, and describe it."""
    unzipped = unzip_companions(task.file, task.companions, task.scratch, task.most_bytes)
    configs = read_configs(task.companions | unzipped)
    path = accept_upload(task.file, task.external_data, task.scratch, task.most_bytes)
    model = StoredModel(path, configs=configs).open()
    check(model.with_its_cache())
    try:
        return replace(describe_file(path, model), companions=unzipped)
    except (ValueError, KeyError, IndexError, TypeError) as error:  # the checker stops at an operator it does not know
        raise InvalidModel(f"The file is not a valid ONNX model: {first_line(error)}") from error


def describe_file(path: Path, model: OnnxFile) -> ModelFile:
    """Survey and describe a model that is about to be stored."""
    constants = survey_weights(model.program)
    survey = Survey(release=__version__, constants=constants) if is_large(model) else None
    description = Trainability(model, constants).describe()
    description.pixel_scaling = pixel_scaling(model)
    return ModelFile(path, description, model.zipped, survey)


@InspectTokenizer.implementation
def inspect_tokenizer(task: InspectTokenizer) -> None:
    if not Tokenizer(task.file).vocabulary:
        raise InvalidInput("The part 'tokenizer' has an empty vocabulary. Save it once trained.", "invalid_tokenizer")


@DrawModel.implementation
def draw_model(task: DrawModel) -> Path:
    model = read_for_display(task.file)
    match task.format:
        case "text":
            text = listing_of(model)
        case "dot":
            text = to_dot(picture_of(model))
        case "svg":
            text = to_svg(picture_of(model))
    path = task.scratch / "graph"
    path.write_text(text, encoding="utf-8")
    return path


@CompareModels.implementation
def compare_models(task: CompareModels) -> Changes:
    """Measure how far each weight of a retrained model has moved from its parent's."""
    model = task.model
    assert model.parent_id is not None
    after = open_model(task.files[model.id]).program.stored
    before = open_model(task.files[model.parent_id]).program.stored
    weights = [weight_change(weight.name, after[weight.name], before.get(weight.name)) for weight in model.weights]
    return Changes(parent_id=model.parent_id, weights=weights)


@Predict.implementation
def predict(task: Predict) -> Path:
    """Run a model on a JSON request, and return the path of the JSON answer."""
    model = open_model(task.file).with_its_cache()
    inputs = inputs_of(model)
    arrays = read_inputs(task.request.read_bytes(), inputs)
    runner = reference_runner_for(model, [output.name for output in outputs_of(model)])
    path = task.scratch / "answer.json"
    write_outputs(path, prediction.predict(runner, inputs, arrays, task.max_bytes), task.max_bytes)
    return path
