"""The GPU benchmark's jobs. Windows are blended with a Gaussian at overlap 0.5, in float32 but for SegResNet."""

import gc
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path

import monai
import numpy as np
import torch
from monai.inferers import SliceInferer
from monai.networks.nets import SegResNet, UNet
from torch import nn

import fe_slicing as fs
from benchmarks.cases import Case
from benchmarks.gpu_measure import MOST_ROUNDS, Job, measure, release
from benchmarks.layers import NETWORKS
from benchmarks.training import make_model


@dataclass(frozen=True)
class Setting:
    device: str
    place: str
    toy: bool
    folder: Path

    @property
    def home(self):
        """Where the input starts and the result ends."""
        return self.device if self.place == "device" else "cpu"

    @property
    def monai_name(self):
        return "MONAI" if self.place == "device" else "MONAI, stitched on the device"

    def case(self, size, window, classes, per_call, **options):
        if self.toy:
            size, window = [(32 if len(size) == 2 else 12) + length % 2 for length in size], 8
        return Case(tuple(size), window, classes, per_call, **options)

    def noise(self, *shape):
        return torch.randn(shape, device=self.device)  # The host would take seconds.

    def data(self, case):
        return self.noise(1, case.channels, *case.size).to(self.home)


def without_biases(model):
    """With random weights, the last bias would decide every label, and any two results would agree."""
    for name, weights in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(weights)
    return model.eval()


def light_unet(on, rank, channels, classes):
    widths = (4, 8) if on.toy else (16, 32, 64, 128)
    return without_biases(UNet(rank, channels, classes, widths, [2] * (len(widths) - 1), norm="batch")).to(on.device)


class FromBytes(nn.Sequential):
    def forward(self, x):
        return super().forward(x.float() / 255 - 0.5)


def alone(model, group, count):
    """A function that only calls the model, on `count` pieces in groups that are on the device already."""
    full, rest = divmod(count, len(group))
    groups = [group] * full + [group[:rest]] * bool(rest)

    def run():
        for pieces in groups[:-1]:
            model(pieces)
        return model(groups[-1])

    return run


def one_call(on, case):
    return on.noise(case.per_call, case.channels, *[case.window] * len(case.size))


def monai_windows(on, case, model):
    """MONAI with our weights, so that the call that is timed is also the one that is checked.

    It stitches on the device even for a host input. That is its faster way wherever the scores fit.
    """
    weights = case.weights().to(on.device)
    return lambda x: case.monai(model, x, roi_weight_map=weights, sw_device=on.device, device=on.device).to(on.home)


def described(case):
    shape = "x".join(map(str, [case.channels] * (case.channels > 1) + list(case.size)))
    return f"{shape}, window {case.window}, {case.per_call} per call, {case.classes} classes"


def windows(on, case):
    model, x = light_unet(on, len(case.size), case.channels, case.classes), on.data(case)
    tiled = case.sliced(model)
    floor = alone(model, one_call(on, case), len(tiled.plan(x)))
    return Job(described(case), floor, on.monai_name, partial(monai_windows(on, case, model), x), partial(tiled, x))


def segresnet(on, size, classes):
    case = on.case(size, 96, classes, 4, labels=True)
    layers = {"init_filters": 8, "blocks_down": (1, 1), "blocks_up": (1,)} if on.toy else {"init_filters": 16}
    model = SegResNet(out_channels=classes, **layers).half().to(on.device).eval()
    x, tiled = on.data(case).half(), case.sliced(model)

    def compared(*_):
        """Our weights underflow in float16, so the check has MONAI blend in float32, on a part of the volume."""
        part = x[:, :, :160]
        return tiled(part), monai_windows(on, case, lambda own: model(own.half()).float())(part.to(on.device).float())

    floor = alone(model, one_call(on, case).half(), len(tiled.plan(x)))
    peer = partial(case.monai, model, x.to(on.device))
    return Job(f"{described(case)}, float16", floor, "MONAI, all on the device", peer, partial(tiled, x), compared)


def volume(on, size, classes, labels):
    return windows(on, on.case(size, 96, classes, 4, labels=labels))


def small_windows(on):
    return windows(on, on.case((2048, 2048), 32, 2, 64))


def slide(on, masked):
    from benchmarks.masks import tissue

    case = on.case((16_384, 16_384), 512, 4, 8, channels=3, labels=True)
    model = FromBytes(light_unet(on, 2, 3, case.classes)).eval()
    x = torch.randint(256, (1, 3, *case.size), dtype=torch.uint8, device=on.device).to(on.home)
    mask = tissue()[::16, ::16] if on.toy else tissue()
    slicer = fs.MaskedSlicer(case.slicer(), mask) if masked else case.slicer()
    tiled, theirs = fs.sliced(model, slicer, slices_per_call=case.per_call), monai_windows(on, case, model)

    def inside(*results):
        zoom = case.size[0] // len(mask)
        cells = torch.from_numpy(mask.copy()).to(on.device).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
        return [result.to(on.device)[0, 0][cells] for result in results]

    def peer():
        return theirs(x.to(on.device).float())  # MONAI blends in the input's dtype, and bytes go up faster than floats.

    plan = tiled.plan(x)
    floor = alone(model, x.new_empty(one_call(on, case).shape, device=on.device).random_(), len(plan.kept))
    job = Job(f"{described(case)}, uint8", floor, "MONAI, uploaded whole", peer, partial(tiled, x))
    if on.place == "device":
        job.peer_name = "MONAI"
    if masked:
        job.size += f", {len(plan.kept)} of {len(plan)} windows"
        job.peer_name += ", no mask"
        job.compared = inside
    return job


def planes(on):
    count, side, per_call, classes = (6, 16, 4, 4) if on.toy else (256, 512, 16, 4)
    model, x = light_unet(on, 2, 1, classes), on.noise(1, 1, count, side, side).to(on.home)
    theirs = SliceInferer(0, (side, side), per_call, sw_device=on.device, device=on.device)
    return Job(
        f"{count} planes of {side}x{side}, {per_call} per call, {classes} classes",
        alone(model, on.noise(per_call, 1, side, side), count),
        on.monai_name.replace("MONAI", "SliceInferer"),
        lambda: theirs(x, model).to(on.home),
        partial(fs.sliced(model, fs.AxisSlicer(2), slices_per_call=per_call), x),
    )


def flips(on):
    case, axes = on.case((240, 192, 192), 96, 14, 4, labels=True), (2, 3, 4)
    model, x = light_unet(on, 3, 1, case.classes), on.data(case)
    flipped = [some for count in (1, 2, 3) for some in combinations(axes, count)]

    def averaged(pieces):
        total = model(pieces)
        for some in flipped:
            total += model(pieces.flip(some)).flip(some)
        return total.div_(8)

    tiled = fs.sliced(model, fs.NestedSlicer(case.slicer(), fs.FlipSlicer(axes)), slices_per_call=case.per_call)
    return Job(
        f"{described(case)}, 8 flips",
        alone(model, one_call(on, case), 8 * len(case.sliced(model).plan(x))),
        f"{on.monai_name}, flips by hand",
        partial(monai_windows(on, case, averaged), x),
        partial(tiled, x),
    )


def layers(on):
    """A network with instance norm. Windows cannot give its whole result, so the check is against the whole call."""
    case = on.case((320, 192, 192), 96, 2, 4)
    model = (UNet(3, 1, 2, (4, 8), (2,)) if on.toy else NETWORKS["DynUNet"]()).to(on.device).eval()
    x, memory = on.data(case), "100kB" if on.toy else "2GB"
    whole, ours = partial(model, x.to(on.device)), fs.layerwise(model, memory=memory)
    size = f"{described(case)}; ours has memory={memory}, and the model alone is the whole call"
    peer = partial(monai_windows(on, case, model), x)
    return Job(size, whole, on.monai_name, peer, partial(ours, x), lambda result, _: (result, whole()))


def store(on):
    import zarr

    case = on.case(VOLUME, 96, 14, 4, labels=True)
    model, chunks = light_unet(on, 3, 1, case.classes), (1, 1, *[case.window] * 3)
    source = zarr.create_array(on.folder / "source.zarr", data=on.data(case).numpy(), chunks=chunks, overwrite=True)
    tiled, theirs = case.sliced(model), monai_windows(on, case, model)

    def peer():
        labels = theirs(torch.from_numpy(source[...]).to(on.device)).numpy()
        return zarr.create_array(on.folder / "theirs.zarr", data=labels, chunks=chunks, overwrite=True)

    floor = alone(model, one_call(on, case), len(tiled.plan(source)))
    ours = partial(tiled.store, on.folder / "ours.zarr", source, overwrite=True)
    return Job(described(case), floor, "read whole, MONAI, write", peer, ours)


def jax_model(on):
    import jax

    try:
        device = jax.devices(on.device)[0]
    except RuntimeError as error:
        raise RuntimeError(f"JAX has no {on.device} device here. Install jax[cuda12] or jax[cuda13].") from error
    jax.config.update("jax_default_device", device)
    case = on.case((2048, 2048), 256, 4, 8, channels=3)
    if on.toy:  # Each new shape is compiled.
        case = replace(case, size=(12, 20))
    rng = np.random.default_rng(0)
    kernels = [rng.standard_normal((*pair, 3, 3), "float32") / 8 for pair in ((32, 3), (32, 32), (case.classes, 32))]

    @jax.jit
    def model(x):
        for kernel in kernels:
            x = jax.lax.conv(jax.numpy.tanh(x), kernel, (1, 1), "SAME")
        return x

    def through_dlpack(pieces):
        return torch.from_dlpack(model(jax.dlpack.from_dlpack(pieces.contiguous())))

    x, tiled = on.data(case), case.sliced(model)
    own = jax.device_put(x.cpu().numpy()) if on.place == "device" else x.numpy()
    floor = alone(model, jax.device_put(one_call(on, case).cpu().numpy()), len(tiled.plan(own)))
    return Job(
        described(case),
        lambda: jax.block_until_ready(floor()),
        f"{on.monai_name}, through DLPack",
        partial(monai_windows(on, case, through_dlpack), x),
        lambda: jax.block_until_ready(tiled(own)),
        foreign_peak=lambda: device.memory_stats()["peak_bytes_in_use"],
    )


def training(on):
    batch, piece, side = (6, 2, 8) if on.toy else (256, 16, 128)
    x, y = (on.noise(batch, channels, side, side).to(on.home) for channels in (3, 1))

    def built():
        torch.manual_seed(0)
        return fs.build(lambda: make_model().to(on.device), lambda weights: torch.optim.SGD(weights, 0.1))

    def weights(model):
        return nn.utils.parameters_to_vector(model.parameters())

    @torch.enable_grad()
    def by_hand(model, x, y):
        total = 0
        for inputs, truth in zip(x.split(piece), y.split(piece), strict=True):
            loss = nn.functional.mse_loss(model(inputs.to(on.device)), truth.to(on.device)) * len(inputs) / batch
            loss.backward()
            total += loss.detach()
        model.optimizer.step()
        model.optimizer.zero_grad()
        return total

    ours, theirs, spare = built(), built(), built()
    start = weights(ours)
    network = fs.Network(
        [
            fs.ModelOp(ours, "x", "p"),
            fs.MeanSquaredError(("p", "y"), "loss"),
            fs.UpdateOp(ours, "loss", merge_grad="batch"),
        ],
        slicers=[fs.ConcatSlicer(piece, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")],
    )
    return Job(
        f"a step on {batch}x3x{side}x{side}, in pieces of {piece}",
        partial(by_hand, spare, x.to(on.device), y.to(on.device)),
        "hand-written accumulation",
        partial(by_hand, theirs, x, y),
        torch.enable_grad()(lambda: network.transform({"x": x, "y": y}, "train")),
        lambda *_: (weights(ours) - start, weights(theirs) - start),
    )


VOLUME = (384, 288, 288)
JOBS = {
    "segresnet-105": partial(segresnet, size=(512, 384, 384), classes=105),
    "segresnet-14": partial(segresnet, size=(512, 384, 384), classes=14),
    "segresnet-105-uneven": partial(segresnet, size=(507, 377, 375), classes=105),
    "labels-14": partial(volume, size=VOLUME, classes=14, labels=True),
    "labels-105": partial(volume, size=VOLUME, classes=105, labels=True),
    "scores-14": partial(volume, size=VOLUME, classes=14, labels=False),
    "scores-105": partial(volume, size=(192, 192, 192), classes=105, labels=False),  # 2.8 GiB to bring to the host.
    "slide": partial(slide, masked=False),
    "slide-masked": partial(slide, masked=True),
    "planes": planes,
    "layerwise": layers,
    "flips": flips,
    "small-windows": small_windows,
    "store": store,
    "training": training,
    "jax": jax_model,
}


def start(options):
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device. To try it without one, pass --toy --device cpu.")
    ones = torch.ones(1, 1, 3, 3, device=options.device)
    nn.functional.conv2d(ones, ones).item()  # Loading cuDNN would take from the first job's share.
    gc.freeze()  # Or each collection walks through every framework's objects.
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    return f"{name}, with torch {torch.__version__} and MONAI {monai.__version__}" + ", at toy sizes" * options.toy


@torch.no_grad()
def run(options, name, place, seconds):
    end = time.monotonic() + seconds
    torch.manual_seed(0)
    job = JOBS[name](Setting(options.device, place, options.toy, Path(options.folder)))
    return measure(job, options.device, end, 1 if options.toy else MOST_ROUNDS)


def clear(options):
    release(options.device)
