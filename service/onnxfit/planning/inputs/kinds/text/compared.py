"""Texts that an encoder embeds one by one, for a loss that compares their embeddings."""

import re
from dataclasses import replace

import numpy as np

from onnxfit.data.binding import column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.hashing import row_hashes
from onnxfit.data.lazy import Array, Column
from onnxfit.data.lists import holds_lists
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.tokens import embedding_output, gives_embeddings
from onnxfit.planning.inputs.kinds.base import UNITS, ColumnKind, Preparation, Prepared, recorded_preprocess
from onnxfit.planning.inputs.kinds.text.choice import require_text
from onnxfit.planning.inputs.kinds.text.names import TextTable, are_a_named_pair, guessed_texts, is_open
from onnxfit.planning.inputs.kinds.text.tokenising import Tokenising
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec, Loss, Text, Tokenised
from onnxfit.targets.embeddings import TEXT_NUMBERS, view_column
from onnxfit.targets.labels import distinct

_CLASSES = re.compile(r"labels?|class", re.IGNORECASE)


class ComparedTextsKind(ColumnKind):
    """The anchor's tokens feed the model's inputs. Each other text gets columns of its own, for a further pass."""

    def recognise(self, job: Preparation, dataset: ColumnDataset) -> JobSpec:
        spec = job.spec
        asked = [loss for loss in spec.losses if loss.compares_texts]
        if len(asked) > 1:
            raise InvalidSpec("A job takes only one loss that compares texts.")
        # An entry of plain text gives no more than such a text's `max_length`.
        others = {name: entry for name, entry in spec.preprocess.items() if not isinstance(entry, Text) or entry.pair}
        job = replace(job, spec=spec.model_copy(update={"preprocess": others}))
        if not asked and not is_open(job, dataset):
            return spec
        table = TextTable(job.spec, dataset)
        if not asked and not _is_usual(job, table):
            return spec
        loss = (asked or spec.losses)[0]
        filled = _with_kind(_with_texts(loss, table, dataset), table, job)
        filled = filled.model_copy(
            update={"output": loss.output or embedding_output(job.model, loss.pooling not in (None, "none"))}
        )
        return spec.model_copy(update={"losses": [filled if each is loss else each for each in spec.losses]})

    def text_columns(self, spec: JobSpec) -> list[str]:
        return [name for loss in spec.losses for name in loss.texts]

    def prepare(self, data: Prepared, job: Preparation) -> Prepared:
        dataset, texts = data.dataset, self.text_columns(job.spec)
        if not texts:
            return data
        earlier = recorded_preprocess(job.model)
        asked = {name: entry.max_length for name, entry in earlier.items() if isinstance(entry, Text)}
        asked |= _asked_lengths(job.spec, dataset, texts)
        tokenising = Tokenising(texts[0], job)
        entries, sequences = {}, {}
        for name in texts:
            require_text(name, dataset.columns[name])
            if holds_lists(dataset.columns[name]):
                raise InvalidSpec(
                    f"Column {name!r} holds lists. Give each positive a row of its own, and each of a row's negatives "
                    "a column: `negative_1`, `negative_2` and so on.",
                    "list_column",
                )
            entries[name] = Text(kind="text", max_length=tokenising.max_length(asked.get(name)))
            sequences[name] = tokenising.of_texts(dataset, [name], entries[name].max_length)

        width = tokenising.width(*sequences.values())
        made: dict[str, Column] = {}
        hashes = []
        warnings = guessed_texts(job, texts, "the anchor, its positive and any negative")
        for name in texts:
            columns = tokenising.columns(sequences[name], width)
            made |= {fed if name == texts[0] else view_column(fed, name): values for fed, values in columns.items()}
            hashes.append(row_hashes(columns[tokenising.inputs.ids.name]))
            warnings += tokenising.warnings(sequences[name], width, [name])
        made[TEXT_NUMBERS] = np.unique(np.stack(hashes, 1), return_inverse=True)[1].reshape(-1, len(texts))
        made[UNITS] = _units(made[TEXT_NUMBERS][:])
        return tokenising.bound(data, made, entries, _one_for_each_code(warnings))


def _is_usual(job: Preparation, table: TextTable) -> bool:
    """Whether a spec that names no loss has an encoder, texts to compare, and either no target or one of scores."""
    spec = job.spec
    if spec.head or spec.classes or len(spec.losses) > 1 or spec.losses[0].kind:
        return False
    texts, target = table.texts_in_order(), table.target_or_scores()
    if len(texts) < 2 or (target and not table.holds_one_number(target)):
        return False
    return gives_embeddings(job.model, expected=are_a_named_pair(texts))


def _with_kind(loss: Loss, table: TextTable, job: Preparation) -> Loss:
    """Pairs with scores train `cosent`, and all others `contrastive`."""
    target = loss.target or table.target_or_scores()
    if loss.kind == "contrastive":
        if target and len(job.spec.losses) == 1 and not job.training:
            raise InvalidSpec(
                f"`contrastive` takes every pair for a match, but {target!r} seems to score them. To learn the scores, "
                "leave out the loss's `kind`. Otherwise leave that column out with `ignore`."
            )
        return loss
    if not (target or loss.kind):
        if judgements := table.judgements():
            raise InvalidSpec(
                f"The column {listed(judgements)} may say which pairs match. If it is a score, name it as the "
                "`target`. If every pair is a match, leave it out with `ignore`.",
                "ambiguous_text",
            )
        return loss.model_copy(update={"kind": "contrastive"})
    if loss.negative:
        detail = f"The scores in {target!r} are for two texts, but {listed(columns_of(loss.negative))} hold more."
        raise InvalidSpec(f"{detail} Leave out one or the other with `ignore`.", "ambiguous_text")
    if not loss.kind and not table.named_target:
        _refuse_classes(target, table)
    return loss.model_copy(update={"kind": "cosent", "target": target})


def _with_texts(loss: Loss, table: TextTable, dataset: ColumnDataset) -> Loss:
    """Fill in the loss's columns. Negatives are only looked for if the spec names none of its texts."""
    named = [find_column(dataset, name, "losses") for name in loss.texts]
    if len(set(named)) < len(named):
        raise InvalidSpec(f"The loss compares {listed(named)}, which must be different columns.")
    spelt = dict(zip(loss.texts, named, strict=True))
    rest = [name for name in table.texts_in_order() if name not in named]
    if len(rest) < [loss.anchor, loss.positive].count(None):
        raise InvalidSpec(
            f"The loss compares two columns of text, but the dataset has {listed(table.texts())}. Name them in its "
            "`anchor` and `positive`.",
            "unknown_column",
        )
    anchor = spelt[loss.anchor] if loss.anchor else rest.pop(0)
    positive = spelt[loss.positive] if loss.positive else rest.pop(0)
    negatives = [spelt[name] for name in columns_of(loss.negative)] if named else rest
    negative = negatives[0] if len(negatives) == 1 else negatives or None
    return loss.model_copy(update={"anchor": anchor, "positive": positive, "negative": negative})


def _refuse_classes(target: str | list[str] | None, table: TextTable) -> None:
    """Refuse to guess that numbered classes are scores. In data on entailment, the closest pairs have the label 0,
    and -1 stands for none.
    """
    if not isinstance(target, str) or not _CLASSES.fullmatch(target):
        return
    values = distinct(table.free.columns[target], 4)
    if np.count_nonzero(values >= 0) == 3 and not (values % 1).any():
        raise InvalidSpec(
            f"The column {target!r} may hold three classes, or scores. If more alike texts have higher numbers, give "
            f'"target": "{target}". To classify the pairs, give "head": {{}} and join them in `preprocess`.',
            "ambiguous_text",
        )


def _asked_lengths(spec: JobSpec, dataset: ColumnDataset, texts: list[str]) -> dict[str, int | None]:
    lengths = {}
    for name, entry in spec.preprocess.items():
        if not isinstance(entry, Tokenised):
            continue
        column = column_like(dataset, name)
        if column not in texts or not isinstance(entry, Text) or entry.pair:
            raise InvalidSpec(
                f"The loss embeds {listed(texts)} one by one, so `preprocess` cannot tokenise {name!r} so."
            )
        lengths[column] = entry.max_length
    return lengths


def _units(numbers: Array) -> Array:
    """Number the rows that must be held out together: those of one anchor, and a pair with its mirror image."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    anchors, positives, count = numbers[:, 0], numbers[:, 1], numbers.max() + 1
    is_mirrored = np.isin(anchors * count + positives, positives * count + anchors)
    links = coo_array((np.ones(is_mirrored.sum()), (anchors[is_mirrored], positives[is_mirrored])), (count, count))
    return np.asarray(csgraph.connected_components(links, directed=False)[1][anchors])


def _one_for_each_code(warnings: list[Notice]) -> list[Notice]:
    """A job keeps one warning of each code, so those on several columns are joined."""
    details: dict[str, dict[str, None]] = {}
    for warning in warnings:
        details.setdefault(warning.code, {})[warning.detail] = None
    return [Notice(code=code, detail=" ".join(parts)) for code, parts in details.items()]
