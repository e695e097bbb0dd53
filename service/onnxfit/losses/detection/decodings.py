"""Turns a detector's four numbers for each candidate into corners, in fractions of its input."""

import torch
from torch import Tensor

from onnxfit.targets.detectors.anchors import CENTRE, SIZE, STRIDE
from onnxfit.targets.detectors.box_formats import to_corners
from onnxfit.targets.detectors.detector import Detector

_USUAL_VARIANCES = (0.1, 0.2)
_LARGEST_EXPONENT = 10.0  # so that a size stays finite


class BoxDecoder:
    """Decodes as the file's callers do. Where the file has done that, only the format and the units change."""

    def __init__(self, detector: Detector, device: torch.device) -> None:
        self._layout = layout = detector.layout
        self._anchors = torch.tensor(detector.anchors, dtype=torch.float32, device=device)
        self.anchors = corners_of(self._anchors[:, CENTRE], self._anchors[:, SIZE])
        if not layout.decoding:
            self._to_corners = torch.from_numpy(to_corners(layout, detector.size)).to(device)

    def corners(self, numbers: Tensor) -> Tensor:
        """`numbers` is `[..., candidates, 4]`."""
        decoding = self._layout.decoding
        if decoding is None:
            return numbers @ self._to_corners
        centre, size, stride = (self._anchors[:, part] for part in (CENTRE, SIZE, STRIDE))
        shift, growth = numbers[..., :2], numbers[..., 2:]
        match decoding:
            case "distances":
                return torch.cat([centre - shift * stride, centre + growth * stride], dim=-1)
            case "ssd":
                of_shift, of_growth = self._layout.variances or _USUAL_VARIANCES
                return corners_of(centre + shift * of_shift * size, size * _exp(growth * of_growth))
            case "yolox":
                return corners_of(centre + (shift - 0.5) * stride, stride * _exp(growth))
            case "yolov3":
                return corners_of(centre + (shift.sigmoid() - 0.5) * stride, size * _exp(growth))
            case "yolov5":
                return corners_of(centre + (2 * shift.sigmoid() - 1) * stride, size * (2 * growth.sigmoid()).square())


def corners_of(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def _exp(exponents: Tensor) -> Tensor:
    return exponents.clamp_max(_LARGEST_EXPONENT).exp()
