"""The kinds of column that need preparing before a model or a loss can take them. `base.py` says what one provides."""

from onnxfit.planning.inputs.kinds.annotations import AnnotationKind
from onnxfit.planning.inputs.kinds.audio import AudioKind
from onnxfit.planning.inputs.kinds.base import ColumnKind
from onnxfit.planning.inputs.kinds.image import ImageKind
from onnxfit.planning.inputs.kinds.text.chat import ChatKind
from onnxfit.planning.inputs.kinds.text.compared import ComparedTextsKind
from onnxfit.planning.inputs.kinds.text.plain import TextKind
from onnxfit.planning.inputs.kinds.text.words import WordsKind
from onnxfit.planning.inputs.kinds.transcripts import TranscriptKind

# In the order in which they prepare a dataset. Audio and text bind their inputs first, and images take one that is
# left. Boxes and masks then follow the images.
KINDS: list[ColumnKind] = [
    TranscriptKind(),
    AudioKind(),
    ChatKind(),
    WordsKind(),
    ComparedTextsKind(),
    TextKind(),
    ImageKind(),
    AnnotationKind(),
]
