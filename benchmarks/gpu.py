"""SegResNet in float16 on a CUDA device: from a host volume to host labels, beside MONAI."""

import torch
from monai.networks.nets import SegResNet

from benchmarks.cases import Case
from benchmarks.measure import header, row, seconds


def synchronized(fn):
    def run():
        result = fn()
        torch.cuda.synchronize()
        return result

    return run


def peak_gibibytes(fn):
    """What tensors took, and what the allocator held for them."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    fn()
    return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


def compare(case):
    torch.manual_seed(0)
    model = SegResNet(init_filters=16, out_channels=case.classes).half().cuda().eval()
    host = torch.from_numpy(case.data()).half()
    tiled, on_device = case.sliced(model), [host.cuda()]
    contenders = {
        "floor": synchronized(case.floor(model, lambda piece: torch.from_numpy(piece).half().cuda(), host)),
        "monai": synchronized(lambda: case.monai(model, *on_device)),
        "ours": synchronized(lambda: tiled(host)),
    }
    # Our weights underflow in float16, so the check has MONAI blend in float32, on a part of the volume.
    part = host[:, :, :160]
    theirs = case.monai(lambda x: model(x.half()).float(), part.float().cuda(), our_weights=True).cpu()
    agreement = (tiled(part) == theirs).float().mean().item()
    if agreement < 0.995:  # Ours rounds the scores to float16 before the argmax, which flips near-ties.
        raise SystemExit(f"Only {agreement:.2%} of the labels agree.")
    time = seconds(contenders, rounds=3)
    memory = {"monai": peak_gibibytes(contenders.pop("monai"))}
    del contenders["floor"], on_device[0]  # Their inputs are on the device, and are no part of our job.
    memory["ours"] = peak_gibibytes(contenders["ours"])
    cells = ("{:.2f} s, {:.1f} GiB ({:.1f} reserved)".format(time[name], *memory[name]) for name in memory)
    against = (
        f"{time['ours'] / time['monai']:.2f} of the time, {memory['ours'][0] / memory['monai'][0]:.2f} of the memory"
    )
    row(case, f"{time['floor']:.2f} s", *cells, against, time["ours"] / time["floor"], f"{agreement:.2%}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, "\n")
    header(
        "job",
        "model alone",
        "MONAI, all on the GPU",
        "ours, host to host",
        "ours / MONAI",
        "ours / model",
        "equal labels",
    )
    with torch.no_grad():
        for size, classes in (((512, 384, 384), 14), ((512, 384, 384), 105), ((507, 377, 375), 105)):
            compare(Case(size, 96, classes, 4, labels=True))
