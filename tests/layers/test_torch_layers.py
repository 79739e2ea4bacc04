"""Each kind of torch layer, alone and in random graphs, against the whole call."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fe_slicing as fs
from tests.layers.support import Module, equal, passes_in, plan_of, randn, ready


def resize(**options):
    return lambda x: F.interpolate(x, **options)


def shuffled_by_hand(x):
    n, c, h, w = x.shape
    return x.reshape(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, c // 4, 2 * h, 2 * w)


def normed_over_channels(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()


def gated(x):
    a, b = x.chunk(2, 1)
    return a * b.sigmoid()


def with_a_slice_overwritten(x):
    y = x + 1
    y[:, :2].mul_(3)
    y[:, 3] = 0
    y[:, 2] = y[:, 2].sigmoid()
    y[y < 0] = 0.5
    return y * 2


def through_data(x, layer):
    y = F.conv2d(x, layer.weight.data) + x.data
    y.data.mul_(2)
    return y


def through_out(x):
    y = x.clone()
    torch.clamp(y, 0, 1, out=y)
    return x + y


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return F.avg_pool2d(x, 3).exp()


LOCAL = {
    "strided": nn.Conv2d(4, 6, 3, 2, 1),
    "dilated": nn.Conv2d(4, 4, 3, padding=3, dilation=(3, 2)),
    "grouped": nn.Conv2d(4, 8, (5, 1), (3, 1), groups=4, bias=False),
    "even kernel": nn.Conv2d(4, 4, (4, 2), padding="same"),
    "valid": nn.Conv2d(4, 4, 5, padding="valid"),
    "stride past the kernel": nn.Conv2d(4, 4, 1, 3),
    "padding past the kernel": nn.Conv2d(4, 4, 2, 2, 5),
    **{mode: nn.Conv2d(4, 4, 5, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")},
    "transposed": nn.ConvTranspose2d(4, 3, 2, 2),
    "transposed, overlapping": nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
    "transposed, long": nn.ConvTranspose2d(4, 2, (7, 4), (3, 2), (4, 0), (2, 1), groups=2),
    "transposed, with gaps": nn.ConvTranspose2d(4, 2, (1, 2), 3, dilation=(1, 2)),
    "max pooling": nn.MaxPool2d(3, 2, 1),
    "max pooling, rounding up": nn.MaxPool2d((2, 3), ceil_mode=True, dilation=(2, 1)),
    "mean pooling": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "mean pooling, rounding up": nn.AvgPool2d(5, 3, 2, ceil_mode=True),
    "adaptive pooling": nn.AdaptiveAvgPool2d((17, 20)),
    **{f"{mode} x2": resize(scale_factor=2, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")},
    **{f"{mode} to a size": resize(size=(101, 23), mode=mode) for mode in ("nearest", "bilinear", "bicubic", "area")},
    "nearest x3": resize(scale_factor=3),
    "corners aligned": resize(scale_factor=2, mode="bilinear", align_corners=True),
    "by a fraction": resize(scale_factor=(1.7, 0.6), mode="bilinear"),
    "antialiased": resize(size=(19, 16), mode="bicubic", antialias=True),
    "pixel shuffle": nn.PixelShuffle(2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x[..., 1:, 1:], 2),
    "pixel shuffle by hand": shuffled_by_hand,
    "padding": lambda x: F.pad(x, (7, 0, 9, 11), value=2.5),
    "padding that crops": lambda x: F.pad(x, (-3, 2, 4, -5)),
    **{f"{mode} padding": (lambda x, mode=mode: F.pad(x, (0, 9, 13, 6), mode)) for mode in ("reflect", "circular")},
    "cropping": lambda x: x[:, 1:, 5:-2:3, 4:].narrow(3, 2, 30),
    "one channel": lambda x: x[:, 2].unsqueeze(1) * x,
    "joining": lambda x: torch.cat([x, x.exp(), torch.ones_like(x[:, :1])], 1),
    "joining samples": lambda x: torch.cat([x, -x]),
    "stacking": lambda x: torch.stack(x.unbind(1)[::-1], -1),
    "splitting": gated,
    "channel shuffle": lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2).flip(1)[:, [0, 2, 1]],
    "swapped axes": lambda x: x.transpose(2, 3).repeat(1, 2, 1, 1).repeat_interleave(2, 2),
    "channels last": Module(lambda x, *own: own[1](own[0](x.movedim(1, -1))), nn.LayerNorm(4), nn.Linear(4, 5)),
    "channel norm by hand": normed_over_channels,
    "unit vectors": lambda x: F.normalize(x, dim=1),
    "over channels": lambda x: x.softmax(1) + x.max(1, keepdim=True).values + x.cumsum(1) + x.argmax(1, True),
    "batch norm": nn.BatchNorm2d(4),
    "instance norm that keeps statistics": nn.InstanceNorm2d(4, track_running_stats=True),
    "activations": nn.Sequential(nn.PReLU(4), nn.PReLU(), nn.GELU(), nn.SiLU(True), nn.Hardswish(), nn.Softplus()),
    "conditions": lambda x: torch.where(x > 0, x.clamp(max=1), 1 - x).masked_fill(x < -1, 7).float(),
    "dropout": nn.Dropout2d(),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
    "a weight for each cell": lambda x: x * torch.arange(61.0)[:, None] + torch.arange(47.0),
    "parts overwritten": with_a_slice_overwritten,
    "through data": Module(through_data, nn.Conv2d(4, 4, 1)),
    "a block without autocast": without_autocast,
    "constants like the input": lambda x: torch.ones(4, 1, 1).type_as(x).expand_as(x) * x + x.new_ones(1, 1, 61, 47),
    "einsum": lambda x: torch.einsum("bchw,kc->bhwk", x, torch.arange(12.0).double().view(3, 4)),
    "in place": lambda x: x.clone().mul_(2).add_(x).relu_(),
}
OVER_SPACE = {
    "instance norm": nn.InstanceNorm2d(4, affine=True),
    "group norm": nn.GroupNorm(2, 4),
    "batch norm without running statistics": nn.BatchNorm2d(4, track_running_stats=False),
    "global pooling": lambda x: torch.cat([F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 1)], 1).flatten(1),
    "squeeze and excitation": Module(
        lambda x, own: x * own(x.mean((2, 3))).sigmoid()[..., None, None], nn.Linear(4, 4)
    ),
    "pooling of a flat view": lambda x: x * x.flatten(2).mean(-1)[..., None, None],
    "a convolution over channels": Module(
        lambda x, own: x * own(x.mean((2, 3)).unsqueeze(1)).transpose(1, 2).unsqueeze(-1), nn.Conv1d(1, 1, 3, padding=1)
    ),
    "pooled and spread again": lambda x: x + F.interpolate(F.adaptive_avg_pool2d(x, 1), x.shape[2:], mode="bilinear"),
    "strips": lambda x: x * x.mean(2, keepdim=True) - x.amax(3, keepdim=True),
    "standardising": lambda x: (x - x.mean()) / x.std() + x.var((2, 3), unbiased=False, keepdim=True),
    "scaling to a range": lambda x: (x - x.min()) / (x.max() - x.amin((1, 2, 3), keepdim=True)),
    "sums and lengths": lambda x: x / x.norm(dim=(2, 3), keepdim=True) + x.sum((0, 2), keepdim=True),
    "both moments at once": lambda x: x * torch.sub(*torch.std_mean(x, (2, 3), keepdim=True)),
}


def after_a_convolution(layer):
    return ready(Module(lambda x, first, own: own(first(x)), nn.Conv2d(2, 4, 3, padding=1), as_module(layer)))


def as_module(layer):
    return layer if isinstance(layer, nn.Module) else Module(layer)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", [*LOCAL, *OVER_SPACE])
def test_a_known_layer_equals_the_whole_call_without_running_whole(name):
    """Neither budget holds the layer's input, which has 183 kB. The smaller one needs columns."""
    model, x = after_a_convolution({**LOCAL, **OVER_SPACE}[name]), randn(2, 2, 61, 47)
    for memory in ("160kB", "36kB"):
        equal(fs.layerwise(model, memory=memory)(x), model(x))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", [name for name, layer in LOCAL.items() if "Conv" in type(layer).__name__])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions_in_narrower_floats(name, dtype):
    """float32 takes oneDNN's path, which float64 never does."""
    model, x = (
        after_a_convolution(nn.Sequential(LOCAL[name], nn.GroupNorm(1, LOCAL[name].out_channels))),
        randn(2, 2, 61, 47),
    )
    model, x = model.to(dtype), x.to(dtype)
    expected = model(x)
    equal(fs.layerwise(model, memory="40kB")(x), expected, 8 * torch.finfo(dtype).eps * float(expected.abs().max()))


UNKNOWN = {
    "cumsum": lambda x: x.cumsum(2),
    "flip": lambda x: x.flip(3),
    "softmax": lambda x: x.softmax(2),
    "fft_rfft2": lambda x: torch.fft.rfft2(x).abs(),
    "sort": lambda x: x.sort(2).values,
    "roll": lambda x: x.roll(3, 2),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
    "cat": lambda x: torch.cat([x, x], 2),
    "median": lambda x: x - x.median(),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_other_layer_runs_whole_or_is_refused_by_name(name):
    layers = nn.Conv2d(2, 64, 3), nn.Conv2d(64, 2, 3), Module(UNKNOWN[name])
    model, x = ready(nn.Sequential(*layers)), randn(1, 2, 61, 47)
    with pytest.raises(
        fs.SlicingError, match=rf"{name} in 2 \(Module\) is not known.*at least memory='(\w+)'"
    ) as refusal:
        fs.layerwise(model, memory="44kB")(x)
    memory = str(refusal.value).partition("at least memory='")[2].partition("'")[0]
    assert passes_in(plan_of(model, x, memory=memory))
    equal(fs.layerwise(model, memory=memory)(x), model(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[..., :47, :] + x[..., :47, :].mT,
        lambda x: (x.flatten(2) + F.avg_pool2d(x, 3, 1, 1).flatten(2)).view(x.shape),
        lambda x: F.dropout(x, training=False).relu_() + x,
        through_out,
        lambda x: F.conv2d(x, x[:1, :, :3, :3]),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: x + torch.zeros(x.shape, dtype=x.dtype),
    ],
)
def test_graphs_that_could_be_mistaken_for_local_ones(fn):
    model = ready(nn.Sequential(nn.Conv2d(2, 64, 1), nn.Conv2d(64, 4, 3, padding=1), Module(fn), nn.ZeroPad2d(1)))
    x = randn(1, 2, 61, 47)
    assert passes_in(plan_of(model, x, memory="1500kB"))
    equal(fs.layerwise(model, memory="1500kB")(x), model(x))


def test_views_of_a_kept_layer_outlive_it():
    model = ready(Module(lambda x, *own: [layer(x).flatten(2) for layer in own], *(nn.Conv2d(4, 4, 3) for _ in "ab")))
    x = randn(1, 4, 96, 80)
    assert passes_in(plan_of(model, x, memory="2MB"))
    equal(fs.layerwise(model, memory="2MB")(x), model(x))


@pytest.mark.parametrize(
    ("shape", "options"), [((200, 46), {"scale_factor": (2, 1.01)}), ((110, 146), {"size": (92, 143)})]
)
def test_nearest_picks_the_cells_that_torch_picks(shape, options):
    x = randn(1, 8, *shape)
    equal(fs.layerwise(resize(**options), memory=x.nbytes)(x), resize(**options)(x))


def test_a_large_blank_constant_is_never_made_whole():
    x = randn(1, 1, 600, 500)
    equal(
        fs.layerwise(lambda x: torch.cat([x, x.new_full(x.shape, 3), torch.ones(x.shape)], 1), memory="1MB")(x)[
            :, 1:
        ].mean(),
        torch.tensor(2.0).double(),
    )


def test_a_mean_far_above_the_spread_costs_no_precision():
    x = (1e4 + randn(1, 2, 300, 100)).float()
    equal(fs.layerwise(lambda x: x.var((2, 3)), memory="50kB")(x).double(), x.double().var((2, 3)), 1e-3)


def test_nan_spreads_as_in_the_whole_call():
    x = randn(2, 2, 61, 47)
    x[0, 0, 30, 20] = torch.nan
    for layer in (nn.GroupNorm(2, 4), LOCAL["transposed, overlapping"], OVER_SPACE["scaling to a range"]):
        model = after_a_convolution(layer)
        equal(fs.layerwise(model, memory="60kB")(x), model(x))


class RandomGraph(nn.Module):
    """Each step applies a random layer to an earlier result, or joins two. All have four channels."""

    def __init__(self, rng, rank):
        super().__init__()
        self.rank, self.first = rank, getattr(nn, f"Conv{rank}d")(1, 4, 1)
        self.layers = nn.ModuleList(as_module(self.drawn(rng)) for _ in range(rng.randint(5, 10)))
        self.sources = [rng.choice([n, n, n, rng.randint(0, n)]) for n in range(len(self.layers))]
        self.joins = [rng.choice([None, (rng.randint(0, n), rng.random())]) for n in range(len(self.layers))]
        self.outputs = sorted({len(self.layers), rng.randint(1, len(self.layers))})

    def drawn(self, rng):
        def each(*options):
            return tuple(rng.choice(options) for _ in range(self.rank))

        def kind(name):
            return getattr(nn, f"{name}{self.rank}d")

        kernel, strides, widths = each(1, 2, 3, 4), each(1, 1, 2, 3), each(0, 1, 2) + each(0, 1, 2)
        half, mode = tuple(size // 2 for size in kernel), rng.choice(["reflect", "replicate", "circular"])
        linear, factor = ["linear", "bilinear", "trilinear"][self.rank - 1], rng.choice([2, 2, 1.5, 0.7])
        return rng.choice(
            [
                lambda: kind("Conv")(4, 4, kernel, strides, each(1, 2), each(1, 1, 2), rng.choice([1, 2, 4])),
                lambda: kind("Conv")(4, 4, 3, padding=1, padding_mode=rng.choice(["zeros", "zeros", mode])),
                lambda: kind("ConvTranspose")(4, 4, kernel, each(1, 2), tuple((size - 1) // 2 for size in kernel)),
                lambda: kind("MaxPool")(kernel, each(1, 2), half, ceil_mode=rng.random() < 0.5),
                lambda: kind("AvgPool")(kernel, each(1, 2), half, rng.random() < 0.5, rng.random() < 0.5),
                lambda: nn.Upsample(scale_factor=factor, mode=linear, align_corners=rng.random() < 0.5),
                lambda: nn.Upsample(scale_factor=factor),
                lambda: lambda x: F.pad(x, widths, mode),
                lambda: lambda x: F.pad(x, [1 - width for width in widths]),
                lambda: kind("BatchNorm")(4),
                lambda: kind("InstanceNorm")(4, affine=True),
                lambda: nn.GroupNorm(rng.choice([1, 2]), 4),
                lambda: lambda x: x * x.mean(tuple(range(2, x.ndim)), keepdim=True).sigmoid(),
                lambda: nn.LeakyReLU(0.2, inplace=rng.random() < 0.5),
                lambda: nn.Softmax(1),
            ]
        )()

    def forward(self, x):
        found = [self.first(x)]
        for layer, source, join in zip(self.layers, self.sources, self.joins, strict=True):
            y = layer(found[source])
            if join is not None:
                other = F.interpolate(found[join[0]], y.shape[2:])
                y = y + other if join[1] < 0.5 else torch.cat([y[:, :2], other[:, 2:]], 1)
            found.append(y)
        return [found[at] for at in self.outputs]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    rng, rank = random.Random(seed), 1 + seed % 3
    model = ready(RandomGraph(rng, rank))
    x = randn(rng.randint(1, 2), 1, *(rng.randint(*[(900, 2000), (50, 90), (24, 32)][rank - 1]) for _ in range(rank)))
    expected = model(x)
    largest = max(4 * x.nbytes, *(own.nbytes for own in expected))
    for share in (1.5, 0.3):
        equal(fs.layerwise(model, memory=int(share * largest))(x), expected)
