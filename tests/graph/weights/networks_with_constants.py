"""Networks in torch that apply a constant. Torch knows which tensors are parameters; an exported file does not say."""

import numpy as np
import torch
from scipy import fft, signal
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    """`forward(self, x)` finds modules and parameters under their names. Arrays become buffers."""

    def __init__(self, shape, forward, **parts):
        super().__init__()
        self.shape, self.compute = shape, forward
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, torch.tensor(np.array(part), dtype=torch.float32))

    def forward(self, x):
        return self.compute(self, x)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def fourier_basis(size, window="hann"):
    basis = np.fft.rfft(np.eye(size)).T * signal.get_window(window, size)
    return np.vstack([basis.real, basis.imag])


def mel_bank(bins=33, filters=10):
    corners = 700 * (np.geomspace(1, 1 + 8000 / 700, filters + 2) - 1)
    hertz = np.linspace(0, 8000, bins)
    return np.stack([np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(filters)], axis=1)


def power(net, audio):
    real, imaginary = functional.conv1d(audio, net.basis, stride=32).transpose(1, 2).chunk(2, dim=-1)
    return real**2 + imaginary**2


def spectral(forward, inputs, size=64, **parts):
    return Network((1, 256), forward, basis=fourier_basis(size)[:, None], head=nn.Linear(inputs, 3), **parts)


def filtered(kernel, channels=1, groups=1):
    """A fixed filter between two layers, where only its numbers can give it away."""
    convolve, layer = (functional.conv1d, nn.Conv1d) if np.ndim(kernel) == 3 else (functional.conv2d, nn.Conv2d)
    return Network(
        (2, 80) if layer is nn.Conv1d else (2, 9, 9),
        lambda net, x: net.last(convolve(net.first(x).relu(), net.kernel, groups=groups).relu()),
        first=layer(2, channels, 1),
        kernel=kernel,
        last=layer(len(kernel), 2, 1),
    )


def graph_network(adjacency, mix=lambda adjacency, x: adjacency @ x):
    return Network(
        (len(adjacency), 5),
        lambda net, x: mix(net.adjacency, net.last((mix(net.adjacency, net.first(x)) + net.bias).relu())),
        adjacency=adjacency,
        first=nn.Linear(5, 7, bias=False),
        bias=nn.Parameter(torch.randn(7)),
        last=nn.Linear(7, 2, bias=False),
    )


def edges(nodes, share, directed=False):
    drawn = np.random.default_rng(nodes).random((nodes, nodes)) < share
    joined = (drawn if directed else drawn | drawn.T) | np.eye(nodes, dtype=bool)
    return joined / np.sqrt(np.outer(joined.sum(1), joined.sum(1)))


def detector(decode, outputs=4, **parts):
    def forward(net, x):
        return decode(net, net.last(net.first(x).relu()).flatten(2).transpose(1, 2))

    return Network((3, 4, 4), forward, first=nn.Conv2d(3, 6, 1), last=nn.Conv2d(6, outputs, 1), **parts)


def ssd(net, offsets, for_centres, for_sizes):
    centres = net.priors[:, :2] + offsets[..., :2] * for_centres * net.priors[:, 2:]
    return torch.cat([centres, net.priors[:, 2:] * torch.exp(offsets[..., 2:] * for_sizes)], dim=-1)


def mean_shift(sign):
    layer = nn.Conv2d(3, 3, 1).requires_grad_(False)
    layer.weight.copy_(torch.eye(3).view(3, 3, 1, 1) / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1, 1) ** -sign)
    layer.bias.copy_(sign * torch.tensor([0.4488, 0.4371, 0.4040]) * 255)
    return layer


SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
GAUSSIAN = np.outer(*[signal.windows.gaussian(5, 1.1)] * 2) / 7.3
DAUBECHIES = np.array([1 + 3**0.5, 3 + 3**0.5, 3 - 3**0.5, 1 - 3**0.5]) / 32**0.5
GAMMATONES = [signal.gammatone(hertz, "fir", numtaps=64, fs=8000)[0] for hertz in (300, 700, 1500)]
PRIORS = np.abs(noise(16, 4))  # as if clustered from data, so with no pattern
CENTRES = (np.stack(np.divmod(np.arange(16), 4), axis=1) + 0.5) / 4.3

NETWORKS = {
    "log-mel": lambda: spectral(
        lambda net, x: net.head(((power(net, x) @ net.mel + 1e-6).log() - net.mean) / net.deviation),
        10,
        mel=mel_bank(),
        mean=noise(10),
        deviation=1 + noise(10) ** 2,
    ),
    "mel without a logarithm": lambda: spectral(
        lambda net, x: net.head(torch.tanh(power(net, x) @ net.mel) * net.scale), 10, mel=mel_bank(), scale=noise(10)
    ),
    "MFCC": lambda: spectral(
        lambda net, x: net.head((power(net, x) @ net.mel + 1e-6).log() @ net.cosines),
        6,
        mel=mel_bank(),
        cosines=fft.dct(np.eye(10), norm="ortho")[:, :6],
    ),
    "chroma": lambda: spectral(
        lambda net, x: net.head(power(net, x).sqrt() @ net.chroma), 12, chroma=np.maximum(noise(33, 12), 0)
    ),
    "short DFT": lambda: spectral(lambda net, x: net.head(power(net, x).sqrt()), 4, size=6),
    "DFT as a product": lambda: Network(
        (32,),
        lambda net, x: net.head((net.first(x).tanh() * net.window) @ net.basis),
        first=nn.Linear(32, 32),
        window=np.kaiser(32, 6),
        basis=fourier_basis(32, "boxcar").T,
        head=nn.Linear(34, 2),
    ),
    "DFT as a kernel": lambda: filtered(fourier_basis(64, "hamming")[:, None]),
    "low-pass": lambda: filtered(signal.firwin(31, 0.5)[None, None]),
    "gammatones": lambda: filtered(np.array(GAMMATONES)[:, None]),
    "pre-emphasis": lambda: filtered([[[-0.97, 1]]]),
    "wavelet": lambda: filtered(np.tile(DAUBECHIES, (4, 1, 1)), channels=4, groups=4),
    "Sobel": lambda: filtered(np.array([SOBEL, SOBEL.T])[:, None]),
    "Gaussian blur": lambda: filtered(np.eye(3)[:, :, None, None] * GAUSSIAN, channels=3),
    "box blur": lambda: filtered(np.full((3, 1, 3, 3), 1 / 9), channels=3, groups=3),
    "grey from colours": lambda: filtered(np.reshape([0.299, 0.587, 0.114], (1, 3, 1, 1)), channels=3),
    "pixel mean and deviation": lambda: Network(
        (3, 4, 4),
        lambda net, x: net.add(net.last(net.first(net.subtract(x)).relu())),
        subtract=mean_shift(-1),
        first=nn.Conv2d(3, 5, 1),
        last=nn.Conv2d(5, 3, 1),
        add=mean_shift(1),
    ),
    "target's mean and deviation": lambda: detector(
        lambda net, y: y * net.deviation + net.mean, deviation=1 + noise(4) ** 2, mean=noise(1, 4)
    ),
    "statistics of each series": lambda: Network(
        (5,),
        lambda net, x: net.head((x - net.means[(series := x[:, 0].long())]) / net.deviations[series]),
        means=noise(9, 5),
        deviations=1 + noise(9, 5) ** 2,
        head=nn.Linear(5, 2),
    ),
    "DFL as a kernel": lambda: detector(
        lambda net, y: functional.conv1d(y.transpose(1, 2).softmax(1), net.bins), 16, bins=np.arange(16)[None, :, None]
    ),
    "DFL as a product": lambda: detector(lambda net, y: y.softmax(-1) @ net.bins, 7, bins=np.arange(7)),
    "uneven bins": lambda: detector(lambda net, y: y.softmax(-1) @ net.bins, 5, bins=noise(5, 1)),
    "bins in a sum": lambda: detector(lambda net, y: (y.softmax(-1) * net.bins).sum(-1), 5, bins=noise(5)),
    "palette": lambda: detector(lambda net, y: y[..., :3] + net.palette[y.argmax(-1)], palette=noise(4, 3)),
    "anchor grid": lambda: detector(lambda net, y: y + net.centres, 2, centres=CENTRES),
    "anchor sizes": lambda: detector(lambda net, y: (y.sigmoid() * 2) ** 2 * net.sizes, sizes=PRIORS[0]),
    "SSD": lambda: detector(lambda net, y: ssd(net, y, *net.variances), priors=PRIORS, variances=[0.1, 0.2]),
    "SSD with pairs of variances": lambda: detector(
        lambda net, y: ssd(net, y, net.small, net.large), priors=PRIORS, small=[0.1, 0.1], large=[0.2, 0.2]
    ),
    "small graph": lambda: graph_network(edges(4, 0.4)),
    "dense graph": lambda: graph_network(edges(12, 0.7)),
    "directed graph": lambda: graph_network(edges(12, 0.5, directed=True)),
    "Laplacian": lambda: graph_network(np.eye(12) - edges(12, 0.2)),
    "graph in an Einsum": lambda: graph_network(
        edges(12, 0.2, directed=True), lambda adjacency, x: torch.einsum("nvc,vw->nwc", x, adjacency)
    ),
}
