"""Small detectors of each family, in torch. Each knows how its callers read it, which is the tests' oracle."""

import io
import warnings
from itertools import pairwise

import onnx
import torch
from torch import nn
from torchvision import ops

HEIGHT, WIDTH = 64, 96
STRIDES = (8, 16)
SIZES = [[[14, 18], 24], [32, [48, 40]]]  # two anchors in each cell
_IN_PIXELS = torch.tensor([WIDTH, HEIGHT, WIDTH, HEIGHT])
_FEATURES = 24


def cells_of(stride):
    """Each cell's column and row."""
    rows, columns = torch.meshgrid(torch.arange(HEIGHT // stride), torch.arange(WIDTH // stride), indexing="ij")
    return torch.stack([columns, rows], dim=-1).reshape(-1, 2).float()


def sizes_of(level):
    return torch.tensor([each if isinstance(each, list) else [each, each] for each in SIZES[level]]).float()


def corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


class Detector(nn.Module):
    """`forward` is what the file has. `found` gives the corners in fractions, and a probability for each score."""

    outputs = ("output",)
    layout = None  # what a job must be told
    background = False

    def __init__(self, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.classes = classes
        widths = [3, 12, _FEATURES, _FEATURES, _FEATURES]
        self.stages = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(widths))
        for stage in self.stages:
            nn.init.kaiming_normal_(stage.weight)

    def layers(self, channels, bias=0.0):
        layers = nn.ModuleList(nn.Conv2d(_FEATURES, channels, 3, padding=1) for _ in STRIDES)
        for layer in layers:
            layer.bias.data += bias
        return layers

    def maps(self, images, layers):
        features = [images - 0.5]
        for stage in self.stages:
            features.append(stage(features[-1]).relu())
        return [layer(each) for layer, each in zip(layers, features[-2:], strict=True)]

    def rows(self, images, layers, width):
        """The candidates of all maps, cell by cell."""
        maps = self.maps(images, layers)
        return torch.cat([each.permute(0, 2, 3, 1).reshape(each.shape[0], -1, width) for each in maps], 1)

    def exported(self, rows=1, opset=17, **metadata):
        """With no number of `rows`, the batch is free."""
        file, axes = io.BytesIO(), {name: {0: "batch"} for name in ("images", *self.outputs)}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.eval(),
                (torch.rand(rows or 2, 3, HEIGHT, WIDTH),),
                file,
                input_names=["images"],
                output_names=list(self.outputs),
                dynamic_axes=None if rows else axes,
                opset_version=opset,
                dynamo=False,
            )
        model = onnx.load_from_string(file.getvalue())
        onnx.helper.set_model_props(model, metadata)
        return model


class Points(Detector):
    """As YOLOv8 and YOLO11: distances from each cell, as the means of bins, and a sigmoid for each class."""

    def __init__(self, classes=3, bins=6):
        super().__init__(classes)
        self.bins, self.of_boxes, self.of_scores = bins, self.layers(4 * bins), self.layers(classes, bias=-3)

    def forward(self, images):
        pairs = zip(self.maps(images, self.of_boxes), self.maps(images, self.of_scores), strict=True)
        width = 4 * self.bins + self.classes
        joined = torch.cat([torch.cat(pair, 1).reshape(images.shape[0], width, -1) for pair in pairs], 2)
        bins, logits = joined.split([4 * self.bins, self.classes], 1)
        shares = bins.reshape(images.shape[0], 4, self.bins, -1).transpose(1, 2).softmax(1)
        distances = nn.functional.conv2d(shares, torch.arange(self.bins).float().reshape(1, -1, 1, 1))[:, 0]
        points = torch.cat([cells_of(stride) + 0.5 for stride in STRIDES]).T
        strides = torch.cat([torch.full((len(cells_of(stride)),), stride) for stride in STRIDES])
        starts, ends = points - distances[:, :2], points + distances[:, 2:]
        return torch.cat([torch.cat([(starts + ends) / 2, ends - starts], 1) * strides, logits.sigmoid()], 1)

    def found(self, images):
        rows = Points.forward(self, images).transpose(1, 2)
        return corners(rows[..., :2], rows[..., 2:4]) / _IN_PIXELS, rows[..., 4:]


class PointsWithNms(Points):
    def forward(self, images):
        rows = super().forward(images)[0].T
        scores, labels = rows[:, 4:].max(1)
        is_likely = scores > 0.01
        boxes, scores, labels = corners(rows[:, :2], rows[:, 2:4])[is_likely], scores[is_likely], labels[is_likely]
        kept = ops.nms(boxes + 1000.0 * labels[:, None], scores, 0.7)
        return torch.cat([boxes, scores[:, None], labels[:, None].float()], 1)[kept]


class Anchored(Detector):
    """As YOLOv5: one layer gives each anchor's box, objectness and classes, all through one Sigmoid."""

    def __init__(self, classes=3):
        super().__init__(classes)
        self.last = self.layers(2 * (5 + classes))
        for layer in self.last:
            layer.bias.data[4 :: 5 + classes] -= 3  # few cells have an object

    def by_anchor(self, images):
        maps = self.maps(images, self.last)
        return [each.reshape(-1, 2, 5 + self.classes, *each.shape[2:]).permute(0, 1, 3, 4, 2) for each in maps]

    def boxes(self, level, shifts, growths):
        cells = cells_of(STRIDES[level]).reshape(HEIGHT // STRIDES[level], -1, 2)
        return (2 * shifts - 0.5 + cells) * STRIDES[level], (2 * growths) ** 2 * sizes_of(level)[:, None, None]

    def forward(self, images):
        levels = []
        for level, logits in enumerate(self.by_anchor(images)):
            shifts, growths, scores = logits.sigmoid().split([2, 2, 1 + self.classes], 4)
            rows = torch.cat([*self.boxes(level, shifts, growths), scores], 4)
            levels.append(rows.reshape(-1, 2 * len(cells_of(STRIDES[level])), 5 + self.classes))
        return torch.cat(levels, 1)

    def found(self, images):
        rows = Anchored.forward(self, images)
        return corners(rows[..., :2], rows[..., 2:4]) / _IN_PIXELS, rows[..., 4:5] * rows[..., 5:]


class AnchoredRaw(Anchored):
    outputs = ("coarse", "fine")
    layout = {"decoding": "yolov5", "anchor_sizes": SIZES}  # noqa: RUF012

    def forward(self, images):
        return self.by_anchor(images)[::-1]


class Darknet(Anchored):
    """As YOLOv3's feature maps, with their channels first."""

    outputs = ("fine", "coarse")
    layout = {"decoding": "yolov3", "anchor_sizes": SIZES}  # noqa: RUF012

    def boxes(self, level, shifts, growths):
        cells = cells_of(STRIDES[level]).reshape(HEIGHT // STRIDES[level], -1, 2)
        return (shifts + cells) * STRIDES[level], growths.logit().exp() * sizes_of(level)[:, None, None]

    def forward(self, images):
        return self.maps(images, self.last)


class Ssd(Detector):
    """Offsets from two anchors in each cell, and a softmax whose first class is the background."""

    outputs, background = ("scores", "boxes"), True

    def __init__(self, classes=3):
        super().__init__(classes)
        self.of_boxes, self.of_scores = self.layers(2 * 4), self.layers(2 * (classes + 1))
        levels = []
        for level, stride in enumerate(STRIDES):
            centres = ((cells_of(stride) + 0.5) * stride).repeat_interleave(2, 0)
            levels.append(torch.cat([centres, sizes_of(level).repeat(len(centres) // 2, 1)], 1))
        self.anchors = torch.cat(levels) / _IN_PIXELS

    def found(self, images):
        offsets, centres, sizes = self.rows(images, self.of_boxes, 4), self.anchors[:, :2], self.anchors[:, 2:]
        boxes = corners(centres + 0.1 * offsets[..., :2] * sizes, sizes * (0.2 * offsets[..., 2:]).exp())
        return boxes, self.rows(images, self.of_scores, self.classes + 1).softmax(2)

    def forward(self, images):
        return self.found(images)[::-1]


class _Nms(torch.autograd.Function):
    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([each])) for each in (20, 0.5, 0.05))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class SsdWithNms(Ssd):
    """As TensorFlow's: the corners have y first, and one NonMaxSuppression takes all classes."""

    outputs = ("boxes", "labels")

    def forward(self, images):
        offsets, anchors = self.rows(images, self.of_boxes, 4).flip(2), (self.anchors * _IN_PIXELS).flip(1)
        sizes, centres = anchors[:, :2], anchors[:, 2:]
        shifts, growths = offsets[..., 2:], offsets[..., :2]
        middle, half = centres + 0.1 * shifts * sizes, sizes * (0.2 * growths).exp() / 2
        boxes = torch.cat([middle - half, middle + half], 2)
        scores = self.rows(images, self.of_scores, self.classes + 1).softmax(2)
        kept = _Nms.apply(boxes, scores[..., 1 : self.classes + 1].transpose(1, 2))
        return boxes[0][kept[:, 2]], kept[:, 1] + 1


class SsdWithAnNmsForEachClass(Ssd):
    """As torchvision's."""

    outputs = ("boxes", "scores", "labels")

    def forward(self, images):
        boxes, scores = (each[0] for each in self.found(images))
        boxes, parts = (boxes * _IN_PIXELS).clamp(min=0), []
        for label in range(1, self.classes + 1):
            is_likely = scores[:, label] > 0.01
            own_boxes, own_scores = boxes[is_likely], scores[:, label][is_likely]
            kept = ops.nms(own_boxes, own_scores, 0.5)
            parts.append((own_boxes[kept], own_scores[kept], torch.full_like(kept, label)))
        return [torch.cat(each) for each in zip(*parts, strict=True)]


class SsdRaw(Ssd):
    outputs = ("loc", "conf")
    layout = {"decoding": "ssd", "anchor_sizes": SIZES}  # noqa: RUF012

    def forward(self, images):
        return self.rows(images, self.of_boxes, 4), self.rows(images, self.of_scores, self.classes + 1)


class Yolox(Detector):
    """Raw offsets from each cell, then an objectness and the classes from layers of their own."""

    layout = {"decoding": "yolox"}  # noqa: RUF012

    def __init__(self, classes=3):
        super().__init__(classes)
        self.of_boxes, self.of_objects, self.of_scores = self.layers(4), self.layers(1, -3), self.layers(classes)

    def forward(self, images):
        parts = [self.maps(images, layers) for layers in (self.of_boxes, self.of_objects, self.of_scores)]
        levels = [torch.cat([a, b.sigmoid(), c.sigmoid()], 1).flatten(2) for a, b, c in zip(*parts, strict=True)]
        return torch.cat(levels, 2).transpose(1, 2)

    def found(self, images):
        rows, cells = self(images), torch.cat([cells_of(stride) for stride in STRIDES])
        strides = torch.cat([torch.full((len(cells_of(stride)), 1), stride) for stride in STRIDES])
        boxes = corners((rows[..., :2] + cells) * strides, rows[..., 2:4].exp() * strides)
        return boxes / _IN_PIXELS, rows[..., 4:5] * rows[..., 5:]


class Distances(Detector):
    """As FCOS: the feature maps share their layers, and each has outputs of its own."""

    outputs = ("bbox_8", "bbox_16", "score_8", "score_16")
    layout = {"decoding": "distances"}  # noqa: RUF012

    def __init__(self, classes=3):
        super().__init__(classes)
        self.of_boxes, self.of_scores = self.layers(4, bias=1.5)[0], self.layers(classes, bias=-3)[0]

    def forward(self, images):
        boxes, scores = (self.maps(images, [layer, layer]) for layer in (self.of_boxes, self.of_scores))
        return [each.flatten(2).transpose(1, 2) for each in (*boxes, *(each.sigmoid() for each in scores))]

    def found(self, images):
        *levels, fine, coarse = self(images)
        boxes = []
        for distances, stride in zip(levels, STRIDES, strict=True):
            points = cells_of(stride) + 0.5
            boxes.append(torch.cat([points - distances[..., :2], points + distances[..., 2:]], 2) * stride)
        return torch.cat(boxes, 1) / _IN_PIXELS, torch.cat([fine, coarse], 1)


class Queries(Detector):
    """As DETR: a set of boxes from a Sigmoid, and raw logits whose last class is the background."""

    outputs, background = ("logits", "pred_boxes"), True

    def __init__(self, classes=3):
        super().__init__(classes)
        self.mixing, self.places = self.layers(32), nn.Parameter(torch.randn(len(cells_of(16)), 32))
        self.hidden, self.of_boxes = nn.Linear(32, 64), nn.Linear(64, 4)
        self.of_scores = nn.Linear(64, classes + self.background)

    def forward(self, images):
        queries = self.hidden(self.maps(images, self.mixing)[1].flatten(2).transpose(1, 2) + self.places).relu()
        return self.of_scores(queries), self.of_boxes(queries).sigmoid()

    def found(self, images):
        logits, boxes = self(images)
        return corners(boxes[..., :2], boxes[..., 2:]), logits.softmax(2) if self.background else logits.sigmoid()


class QueriesWithSigmoids(Queries):
    """As Deformable DETR. With four classes, its scores have the shape of its boxes."""

    background = False

    def __init__(self, classes=4):
        super().__init__(classes)
        self.of_scores.bias.data -= 4


class RefinedQueries(Detector):
    """As RT-DETR: the best cells become the queries, and two layers refine their boxes, whose results are stacked."""

    outputs = ("first", "second")

    def __init__(self, classes=3):
        super().__init__(classes)
        self.mixing, self.hidden = self.layers(32), nn.Linear(32, 32)
        self.of_boxes = nn.ModuleList(nn.Linear(32, 4) for _ in range(2))
        self.of_scores = nn.ModuleList(nn.Linear(32, classes) for _ in range(2))

    def forward(self, images):
        cells = self.maps(images, self.mixing)[0].flatten(2).transpose(1, 2)
        centres = (cells_of(8) + 0.5) * 8 / _IN_PIXELS[:2]
        best = (cells[..., 0] - 9 * centres[:, 0]).topk(20, dim=1).indices  # all lie on the left
        queries = cells.gather(1, best[..., None].expand(-1, -1, 32))
        anchors = torch.cat([centres, torch.full_like(centres, 0.6)], 1).logit()[best]
        layers = zip((queries, self.hidden(queries)), self.of_boxes, self.of_scores, strict=True)
        results = [(of_scores(each), (of_boxes(each) + anchors).sigmoid()) for each, of_boxes, of_scores in layers]
        return [torch.stack(each, 1)[:, -1] for each in zip(*results, strict=True)]

    def found(self, images):
        logits, boxes = self(images)
        return corners(boxes[..., :2], boxes[..., 2:]), logits.sigmoid()


class Resizing(Ssd):
    """As torchvision's: it resizes and pads the image itself, and its boxes are in pixels of the resized one."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, images):
        resized = nn.functional.interpolate(images, self.size, mode="bilinear")
        boxes, scores = super().found(nn.functional.pad(resized, (0, WIDTH - self.size[1], 0, HEIGHT - self.size[0])))
        return scores, boxes * _IN_PIXELS

    def found(self, images):
        scores, boxes = self(images)
        return boxes / torch.tensor(self.size[::-1] * 2), scores


class PointsInAFilledBatch(Points):
    """As Ultralytics' export with an NMS and a free batch, which fills that up with zeros."""

    def forward(self, images):
        rows = super().forward(images)
        return torch.cat([rows, torch.zeros(2 - rows.shape[0], 4 + self.classes, 120)])[: rows.shape[0]]


class AnchoredWithNms(Anchored):
    """As YOLOv7's `end2end` export."""

    def forward(self, images):
        rows = super().forward(images)
        boxes, scores = corners(rows[..., :2], rows[..., 2:4]), rows[..., 5:] * rows[..., 4:5]
        best, labels = scores.max(2, keepdim=True)
        kept = _Nms.apply(boxes, best.transpose(1, 2))[:, 2]
        return torch.cat([boxes[0][kept], labels[0][kept].float(), best[0][kept]], 1)


class TwoStages(Ssd):
    """As Faster R-CNN: the last layers judge the regions that an NMS has picked."""

    outputs = ("proposals", "scores", "boxes")

    def __init__(self, classes=3):
        super().__init__(classes)
        self.judging, self.refining = nn.Linear(12, classes + 1), nn.Linear(12, 4)

    def forward(self, images):
        boxes, scores = (each[0] for each in self.found(images))
        proposals = boxes[ops.nms(boxes, scores[:, 1], 0.5)] * _IN_PIXELS
        regions = ops.roi_align(images, [proposals], 2, sampling_ratio=2).flatten(1)
        return proposals, self.judging(regions).softmax(1), proposals + self.refining(regions)


FAMILIES = [
    *(Points, PointsWithNms, Anchored, AnchoredWithNms, AnchoredRaw, Darknet, Yolox, Distances),
    *(Ssd, SsdWithNms, SsdWithAnNmsForEachClass, SsdRaw, Queries, QueriesWithSigmoids, RefinedQueries),
]
