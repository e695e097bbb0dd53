"""One column of text, or a pair that is joined into one sequence."""

from onnxfit.data.casts import refuse_lists
from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.tokens import gives_one_score, token_inputs
from onnxfit.planning.inputs.kinds.base import ColumnKind, Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.choice import default_text, given_text
from onnxfit.planning.inputs.kinds.text.names import TextTable, are_a_named_pair, guessed_texts, is_open
from onnxfit.planning.inputs.kinds.text.tokenising import Tokenising
from onnxfit.schemas.companions import TOKENIZER
from onnxfit.spec import JobSpec, Text, Tokenised


class TextKind(ColumnKind):
    """Text becomes a new column for each of the model's token inputs, called like that input."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        """Join two texts with a target, if their names say so, or the model gives one score as a reranker does."""
        spec = job.spec
        if not is_open(job, dataset) or len(spec.losses) > 1 or spec.losses[0].compares_texts:
            return spec
        table = TextTable(spec, dataset)
        texts, target = table.texts_in_order(), table.target_or_scores()
        if len(texts) != 2 or target is None:
            return spec
        if not (are_a_named_pair(texts) or (gives_one_score(job.model) and not spec.head)):
            return spec
        if table.earlier(job.model, Text):  # it goes on as it was last trained
            return spec.model_copy(update={"target": target})
        entry = Text(kind="text", pair=texts[1])
        return spec.model_copy(update={"preprocess": {**spec.preprocess, texts[0]: entry}, "target": target})

    def columns_to_make(self, model: OnnxFile) -> list[str]:
        inputs = token_inputs(model)
        return [inputs.ids.name] if inputs else []

    def text_columns(self, spec: JobSpec) -> list[str]:
        entries = [(name, entry) for name, entry in spec.preprocess.items() if isinstance(entry, Tokenised)]
        return [column for name, entry in entries for column in entry.columns_read(name)]

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        if any(isinstance(entry, Tokenised) for entry in data.preprocess.values()):  # another kind has made the tokens
            return data
        spec, model, dataset = job.spec, job.model, data.dataset
        choice = given_text(spec, data)
        if not choice and (inputs := token_inputs(model)):
            choice = default_text(spec, data, model, inputs, has_tokenizer=TOKENIZER in job.files)
        if not choice:
            return data
        column, entry = choice
        texts = entry.columns_read(column)
        for name in texts:
            refuse_lists(name, dataset.columns[name])

        tokenising = Tokenising(column, job)
        max_length = tokenising.max_length(entry.max_length, is_pair=entry.pair is not None)
        sequences = tokenising.of_texts(dataset, texts, max_length)
        width = tokenising.width(sequences)
        entries = {column: entry.model_copy(update={"max_length": max_length})}
        made = tokenising.columns(sequences, width)
        warnings = [*tokenising.warnings(sequences, width, texts)]
        if entry.pair and column in spec.preprocess:
            warnings += guessed_texts(job, texts, "the two halves of a pair")
        return tokenising.bound(data, made, entries, warnings)
