"""Fourier transforms, their windows, and mel filters. A signal's last axis has the real part, or both parts."""

import math

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnxfit.runtime.ops.common import normalise_axis
from onnxfit.runtime.registry import Number, operator
from onnxfit.runtime.values import Unsupported, torch_dtype, widened


@operator("DFT", since=20)
def dft(x: Tensor, length: Number = None, axis: Number = None, *, inverse: int = 0, onesided: int = 0) -> Tensor:
    axis = normalise_axis(-2 if axis is None else axis, x.dim())
    signal = _real_or_complex(x)
    if onesided and signal.is_complex() != bool(inverse):
        raise Unsupported("a one-sided transform " + ("from a real spectrum" if inverse else "of a complex signal"))
    if onesided and inverse:
        if length is not None and length // 2 + 1 != x.shape[axis]:  # onnxruntime and NumPy disagree here
            raise Unsupported("an inverse one-sided transform whose length does not fit the spectrum")
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    if onesided:
        result = torch.fft.rfft(signal, length, axis)
    elif inverse:
        result = torch.fft.ifft(signal, length, axis)
    else:
        result = torch.fft.fft(signal, length, axis)
    return torch.view_as_real(result.resolve_conj()).to(x.dtype)


@operator("DFT", since=17)
def dft_with_fixed_axis(
    x: Tensor, length: Number = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(x: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int = 1) -> Tensor:
    if x.dim() == 2:  # torch's exporter leaves out the last axis of a real signal, and onnxruntime allows it
        x = x.unsqueeze(-1)
    if length is None:
        length = x.shape[1] if window is None else len(window)
    frames = widened(x).unfold(1, length, step).transpose(-1, -2)
    if window is not None:
        frames = frames * window.reshape(length, 1)
    return dft(frames, onesided=onesided).to(x.dtype)


def _real_or_complex(x: Tensor) -> Tensor:
    parts = widened(x).unbind(-1)
    return parts[0] if len(parts) == 1 else torch.complex(*parts)


@operator("HannWindow", since=17)
def hann(size: Number, *, device: torch.device, output_datatype: int = TensorProto.FLOAT, periodic: int = 1) -> Tensor:
    return _cosine_sum((0.5, -0.5), size, periodic, output_datatype, device)


@operator("HammingWindow", since=29)
def hamming(
    size: Number,
    *,
    device: torch.device,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = TensorProto.FLOAT,
    periodic: int = 1,
) -> Tensor:
    return _cosine_sum((alpha, -beta), size, periodic, output_datatype, device)


@operator("HammingWindow", since=17)
def hamming_with_fixed_terms(
    size: Number, *, device: torch.device, output_datatype: int = TensorProto.FLOAT, periodic: int = 1
) -> Tensor:
    return _cosine_sum((25 / 46, -21 / 46), size, periodic, output_datatype, device)


@operator("BlackmanWindow", since=17)
def blackman(
    size: Number, *, device: torch.device, output_datatype: int = TensorProto.FLOAT, periodic: int = 1
) -> Tensor:
    return _cosine_sum((0.42, -0.5, 0.08), size, periodic, output_datatype, device)


def _cosine_sum(terms: tuple[float, ...], size: int, periodic: int, kind: int, device: torch.device) -> Tensor:
    period = size if periodic else size - 1
    angles = 2 * math.pi * torch.arange(size, dtype=torch.float64, device=device) / period
    waves = [term * torch.cos(order * angles) for order, term in enumerate(terms)]
    return torch.stack(waves).sum(0).to(torch_dtype(kind))


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    filters: Number,
    dft_length: Number,
    sample_rate: Number,
    lowest_hertz: Number,
    highest_hertz: Number,
    *,
    device: torch.device,
    output_datatype: int = TensorProto.FLOAT,
) -> Tensor:
    """Build triangular filters that are evenly spaced on the mel scale, 2595 log10(1 + hertz / 700).

    As in onnxruntime, the triangles' corners lie on whole bins, and the last is one step short of the top.
    """
    mels = 2595 * np.log10(1 + np.array([lowest_hertz, highest_hertz]) / 700)
    hertz = 700 * (10 ** (np.linspace(mels[0], mels[1], filters + 2, endpoint=False) / 2595) - 1)
    corners = np.floor((dft_length + 1) * hertz / sample_rate)
    start, peak, end = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    fall = np.where(bins < peak, (peak - bins) / np.maximum(peak - start, 1), (bins - peak) / np.maximum(end - peak, 1))
    return torch.tensor(np.maximum(1 - fall, 0), device=device).to(torch_dtype(output_datatype))
