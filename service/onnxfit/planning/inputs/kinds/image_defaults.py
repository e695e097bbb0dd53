"""What a model says about the images that it takes: in its metadata, or in the files that came with it."""

import ast
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from onnxfit.data.images.placement import Size
from onnxfit.data.images.transform import OPENCV_LINEAR
from onnxfit.graph.config_files import Length
from onnxfit.graph.configs import AnySize, ProcessorConfig, Sides, TimmConfig
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, outputs_of
from onnxfit.planning.inputs.kinds.base import recorded_preprocess
from onnxfit.schemas.descriptions import PixelScaling
from onnxfit.spec import Image

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
# transformers' processors, by how their name begins, that take a `size` of one number for the shorter side.
_BY_SHORTER_SIDE = ("clip", "chineseclip", "bit", "convnext", "levit", "poolformer", "mobilenet", "mobilevit")
# Those, by any part of their name, that also limit the longer side.
_BY_BOTH_SIDES = ("detr", "yolos", "maskformer", "mask2former")
_LONGEST_BY_DEFAULT = 1333
_USUAL_CROP_SHARE = 224 / 256
_CONVNEXT_STRETCHES_FROM = 384
_YOLOS_PATCH = 16
_YOLO_SIDE = 640
_PADDLE_LINE = 48, 320


@dataclass(frozen=True)
class SideLimits:
    """A size that keeps each image's proportions, as DETR's processor does."""

    shorter: int
    longer: int | None = None
    multiple: int = 1  # that both sides are rounded to
    rounds_up: bool = False

    def size_for(self, size: Size) -> Size:
        """The height and the width for an image of this size, rounded as in transformers."""
        least, most = sorted(size)
        shorter = min(self.shorter, (self.longer or math.inf) * least / most)
        sides = [round(shorter), int(shorter * most / least)]
        rounding = math.ceil if self.rounds_up else math.floor
        least, most = (max(1, rounding(side / self.multiple)) * self.multiple for side in sides)
        return (least, most) if size[0] <= size[1] else (most, least)


@dataclass(frozen=True)
class Published:
    """How a model's makers prepare its images."""

    source: PixelScaling
    fields: dict[str, Any]  # of the spec's `Image`. Any `resize` comes with a `crop` of [height, width].
    limits: SideLimits | None = None  # in place of those two

    def sized(self, resize: int | Size, crop: Size, **others: Any) -> "Published":
        return replace(self, fields=self.fields | {"resize": resize, "crop": crop} | others)


def published_for(model: OnnxFile) -> Published | None:
    """Find how the model's makers prepare images. The file itself comes first, as those beside it may be another's."""
    config, processor = model.configs.model, model.configs.processor
    published = _from_yolo_metadata(model) or _for_paddleocr(model)
    if processor and not published:
        published = _from_processor(processor, config.model_type if config else None)
    if config and config.pretrained_cfg and not published:
        published = _from_timm(config.pretrained_cfg)
    return published


def pixel_scaling(model: OnnxFile) -> PixelScaling | None:
    """Tell from where a job would know how to scale this model's pixels, if its spec did not say."""
    if any(isinstance(entry, Image) and entry.scale for entry in recorded_preprocess(model).values()):
        return "record"
    if any(info.dtype == "uint8" and len(info.shape or ()) > 2 for info in inputs_of(model)):
        return "uint8"
    published = published_for(model)
    return published.source if published and published.fields.get("scale") else None


def _from_yolo_metadata(model: OnnxFile) -> Published | None:
    """Read the metadata of Ultralytics' exports. Those of the YOLOv5 repository have only `stride` and `names`."""
    metadata = model.metadata
    if not {"stride", "names"} <= metadata.keys():
        return None
    task = metadata.get("task")
    if task is None and all(len(info.shape or ()) == 2 for info in outputs_of(model)):
        return None  # YOLOv5's classifiers are normalised otherwise, and nothing tells them from those of others
    size = _YOLO_SIDE, _YOLO_SIDE
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        size = TypeAdapter(tuple[Length, Length]).validate_python(ast.literal_eval(metadata.get("imgsz", "")))
    published = Published("metadata", {"scale": 1 / 255})
    if task == "classify":
        return published.sized(size[0] if size[0] == size[1] else size, size)
    maker = metadata.get("head") or metadata.get("description", "").partition(" model")[0]
    fit = "stretch" if "detr" in maker.lower() else "letterbox"
    return published.sized(size, size, fit=fit, interpolation=OPENCV_LINEAR)


def _for_paddleocr(model: OnnxFile) -> Published | None:
    """Recognise a text recogniser of PaddleOCR: by RapidOCR's metadata, or by a dictionary beside Paddle's export."""
    producer = str(model.proto.producer_name)  # it is bytes if it is not UTF-8
    is_paddles = "paddle" in producer.lower() or [info.name for info in inputs_of(model)] == ["x"]
    reads_lines = any(len(info.shape or ()) == 3 for info in outputs_of(model))
    if not reads_lines or not ("character" in model.metadata or (is_paddles and model.configs.vocabulary_file)):
        return None
    if not all((info.shape or [])[1:2] == [3] for info in inputs_of(model)):
        return None
    # It pads with zeros after it has normalised.
    fields = {"scale": 1 / 255, "mean": 0.5, "std": 0.5, "pad_colour": 127.5, "channels": "bgr"}
    fields |= {"fit": "line", "min_width": _PADDLE_LINE[1], "interpolation": OPENCV_LINEAR}
    return Published("metadata", fields).sized(_PADDLE_LINE, _PADDLE_LINE)


def _from_timm(config: TimmConfig) -> Published:
    published = Published("config", {"interpolation": _filter(config.interpolation)})
    if config.mean is not None and config.std is not None:
        published.fields.update(scale=1 / 255, mean=config.mean, std=config.std)
    if config.input_size is None:
        return published
    crop = config.input_size[1:]
    height, width = (int(side / min(1, config.crop_pct or _USUAL_CROP_SHARE)) for side in crop)
    if config.crop_mode == "squash":
        return published.sized((height, width), crop)
    if config.crop_mode == "border":
        return published.sized((height, width), crop, fit="letterbox", pad_colour=_mean_colour(published.fields))
    return published.sized(max(height, width), crop)


def _from_processor(config: ProcessorConfig, model_type: str | None) -> Published | None:
    """Read the settings of one of transformers' image processors. Those for sound have the same file name."""
    if config.size is None and config.image_mean is None and config.rescale_factor is None:
        return None
    family = (config.image_processor_type or config.feature_extractor_type or model_type or "").lower()
    fields = _normalisation(config, family)
    fields["interpolation"] = _filter(config.resample)
    if config.do_flip_channel_order or config.do_flip_channels:
        fields["channels"] = "bgr"
        fields |= {name: fields[name][::-1] for name in ("mean", "std") if isinstance(fields.get(name), list)}
    published = Published("preprocessor_config", fields)
    if config.do_resize is False or config.size is None:
        return published

    size = _sides(config.size)
    if isinstance(config.size, int) and (config.max_size or any(name in family for name in _BY_BOTH_SIDES)):
        size = Sides(shortest_edge=config.size, longest_edge=config.max_size or _LONGEST_BY_DEFAULT)
    elif isinstance(config.size, int) and family.startswith(_BY_SHORTER_SIDE):
        size = Sides(shortest_edge=config.size)
    return _cropped(published, config, family, size) or _padded(published, config, family, size)


def _normalisation(config: ProcessorConfig, family: str) -> dict[str, Any]:
    """The `scale`, `mean` and `std` of an image processor, or nothing if its file leaves them to its code."""
    scale = 1 if config.do_rescale is False else config.rescale_factor or 1 / 255
    normalises = config.do_normalize
    if normalises is None:
        normalises = "mobilevit" not in family and "rtdetr" not in family
    if not normalises:
        return {"scale": scale}
    if config.image_mean is None or config.image_std is None:
        return {}
    mean, std = _as_list(config.image_mean), _as_list(config.image_std)
    if config.rescale_offset and config.do_rescale is not False:
        mean = [each + 1 for each in mean]
    if config.include_top:  # EfficientNet's processor divides a second time
        std = [each * each for each in std]
    return {"scale": scale, "mean": mean, "std": std}


def _cropped(published: Published, config: ProcessorConfig, family: str, size: Sides) -> Published | None:
    """Settle the sizes of a processor that stretches or crops. Returns None for one that keeps all proportions."""
    side = size.shortest_edge
    crop = _height_and_width(config.crop_size) if config.do_center_crop is not False else None
    if side and "convnext" in family and side >= _CONVNEXT_STRETCHES_FROM:
        return published.sized((side, side), (side, side))
    if side and (config.crop_pct or family.startswith(("convnext", "levit"))):
        resize = int(side / (config.crop_pct or _USUAL_CROP_SHARE))
        return published.sized(resize, crop or (side, side), crop_rounding="down")
    if side and crop:
        return published.sized(side, crop, crop_rounding="down")
    if whole := _height_and_width(size):
        return published.sized(whole, crop or whole, crop_rounding="down")
    return None


def _padded(published: Published, config: ProcessorConfig, family: str, size: Sides) -> Published:
    """Settle the sizes of a processor that keeps proportions. It pads with zeros, after it has normalised."""
    published.fields.update(pad_position="bottom_right", pad_colour=_mean_colour(published.fields))
    frame = _height_and_width(config.pad_size) if config.do_pad is not False else None
    if size.shortest_edge and not frame:
        limits = SideLimits(size.shortest_edge, size.longest_edge)
        if config.size_divisor:
            limits = replace(limits, multiple=config.size_divisor, rounds_up=True)
        elif "yolos" in family:
            limits = replace(limits, multiple=_YOLOS_PATCH)
        return replace(published, limits=limits)
    height, width = frame or (size.max_height or size.longest_edge, size.max_width or size.longest_edge)
    if height and width:
        return published.sized((height, width), (height, width), fit="letterbox")
    return published


def _mean_colour(fields: dict[str, Any]) -> list[float]:
    """The colour that is 0 once it is normalised."""
    return [min(max(mean / fields.get("scale", 1), 0), 255) for mean in _as_list(fields.get("mean", 0))]


def _filter(resample: int | str | None) -> str | None:
    return next((name for number, name in _FILTERS.items() if resample in (number, name)), None)


def _sides(size: AnySize) -> Sides:
    if isinstance(size, Sides):
        return size
    height, width = (size, size) if isinstance(size, int) else size
    return Sides(height=height, width=width)


def _height_and_width(size: AnySize | None) -> Size | None:
    sides = _sides(size or Sides())
    return (sides.height, sides.width) if sides.height and sides.width else None


def _as_list(numbers: float | list[float]) -> list[float]:
    return numbers if isinstance(numbers, list) else [numbers]
