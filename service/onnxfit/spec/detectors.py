"""The spec of what a detector's boxes and scores mean."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import Positive, Section

BoxFormat = Literal["cxcywh", "xyxy", "xywh", "yxyx"]
Background = Literal["first", "last", "none"]
Decoding = Literal["ssd", "distances", "yolox", "yolov3", "yolov5"]
Matching = Literal["aligned", "overlap", "one_to_one"]

_Pair = Annotated[list[Positive], Field(min_length=2, max_length=2)]
_Box = Annotated[list[float], Field(min_length=4, max_length=4)]
_MOST_LEVELS, _MOST_ANCHORS = 16, 500_000


class DetectorLayout(Section):
    """What a detector's numbers mean. All of it is found unaided, but for a decoding that the file leaves out."""

    box_format: BoxFormat | None = None
    """A decoded box's four numbers: its centre and size (`cxcywh`), its corners (`xyxy`, `yxyx`), or its top left
    corner and size (`xywh`)."""
    units: Literal["pixels", "fractions"] | None = None
    """Whether decoded boxes are in `pixels` of the model's input, or in `fractions` of it."""
    background: Background | None = None
    """Which score stands for no object, in a softmax over the classes. With `none`, each class has a sigmoid."""
    objectness: bool | None = None
    """Whether the first score says that there is an object at all, and multiplies those of the classes."""
    matching: Matching | None = None
    """How candidates are matched to objects: by their present scores and boxes (`aligned`), by their anchors'
    `overlap`, or `one_to_one`, for a model whose callers need no NMS."""
    decoding: Decoding | None = None
    """How callers turn the file's [offsets into boxes](detection.md#files-that-do-not-decode-their-boxes). Only for a
    file that does not do so itself."""
    anchor_sizes: Annotated[list[list[Positive | _Pair]], Field(min_length=1, max_length=_MOST_LEVELS)] | None = None
    """The anchors of a cell, for each feature map from the finest: a side or [width, height], in pixels. For `ssd`,
    `yolov3` and `yolov5`."""
    strides: Annotated[list[Positive], Field(min_length=1, max_length=_MOST_LEVELS)] | None = None
    """The pixels from one cell to the next, for each feature map from the finest. Default: the nearest powers of 2."""
    anchors: Annotated[list[_Box], Field(min_length=1, max_length=_MOST_ANCHORS)] | None = None
    """Every candidate's anchor, as [x, y, width, height] of its centre and size in fractions of the input. For `ssd`,
    in place of `anchor_sizes`."""
    variances: _Pair | None = None
    """The factors on the offsets of the centre and of the size, for `ssd`. Default: [0.1, 0.2]."""

    @model_validator(mode="after")
    def _fields_go_together(self) -> Self:
        if self.objectness and self.background in ("first", "last"):
            raise ValueError("a detector has either an objectness or a background")
        if self.decoding is None and (self.anchor_sizes or self.strides or self.anchors or self.variances):
            raise ValueError("anchor_sizes, strides, anchors and variances need a decoding")
        if self.decoding and (self.box_format or self.units):
            raise ValueError("box_format and units describe decoded boxes, so they cannot go with a decoding")
        if self.decoding != "ssd" and (self.anchors or self.variances):
            raise ValueError("only the decoding ssd takes anchors and variances")
        if self.anchors and (self.anchor_sizes or self.strides):
            raise ValueError("anchors cannot go with anchor_sizes or strides")
        needs_sizes = self.decoding in ("ssd", "yolov3", "yolov5")
        if needs_sizes and not (self.anchor_sizes or self.anchors):
            raise ValueError(f"the decoding {self.decoding} needs anchor_sizes")
        if self.anchor_sizes and not needs_sizes:
            raise ValueError(f"the decoding {self.decoding} takes no anchor_sizes")
        return self
