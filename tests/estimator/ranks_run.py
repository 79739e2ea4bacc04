"""Runs that one process or several make alike: ranks_run.py FOLDER JOB...

Each job's result goes to FOLDER/JOB.RANK.pickle. An error is a result too, so that later jobs show that no rank hangs.
"""

import contextlib
import datetime
import io
import os
import pickle
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fe_slicing as fs


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


def wrapped(module, **options):
    return DistributedDataParallel(module, **options) if distributed.is_initialized() else module


def net(seed=0, middle=nn.Tanh):
    torch.manual_seed(seed + rank())
    return nn.Sequential(nn.Conv1d(2, 4, 1), middle(), nn.Conv1d(4, 3, 1))


def built(make=net, name="net", **options):
    return fs.build(
        lambda: wrapped(make(), **options), lambda w: torch.optim.SGD(w, 0.3, momentum=0.9), model_name=name
    )


def arrays(rows, seed=0):
    """The first rows have ever fewer targets that count, and row 3 has none."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, (rows, 12))
    ignored = np.where(np.arange(12) < 4 * np.arange(rows)[:, None] % 16, -1, y)
    return {
        "x": rng.normal(size=(rows, 2, 12)).astype("float32"),
        "y": y[:, None],
        "ignored": ignored[:, None],
        "id": np.arange(rows),
    }


def weights(model):
    return np.concatenate([value.double().ravel().numpy() for value in model.state_dict().values()])


class Seen(fs.Trace):
    def __init__(self):
        super().__init__()
        self.ids = {"train": [], "eval": []}

    def on_batch_end(self, data):
        self.ids[self.system.mode] += data["id"].tolist()


def network_for(model, slicer=None, custom=False, **update):
    loss = fs.CrossEntropy(("p", "ignored"), "loss", from_logits=True, ignore_index=-1)
    if custom:
        loss = fs.LambdaOp(lambda p, y: ((p - y) ** 2).mean() / 4, ("p", "y"), "loss")
    slicers = [] if slicer is None else [slicer(slice=("x", "y", "ignored"), unslice="p"), fs.MeanUnslicer("loss")]
    return fs.Network([fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "loss", **update)], slicers=slicers)


def fitted(network, train=None, held_out=None, batch_size=5, traces=(), epochs=2, **options):
    np.random.seed(rank())
    train, held_out = (fs.NumpyDataset(arrays(n, n)) if own is None else own for own, n in ((train, 11), (held_out, 7)))
    pipeline = fs.Pipeline(train, held_out, batch_size=batch_size, **options)
    traces = [seen := Seen(), fs.Accuracy("y", "p"), fs.Dice("y", "p", from_logits=True), *traces]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        history = fs.Estimator(pipeline, network, epochs, traces=traces, log_steps=1).fit("run").history
    history = {f"{mode} {key}": list(steps.values()) for mode, keys in history.items() for key, steps in keys.items()}
    return {"weights": weights(network.models[0]), "history": history, "ids": seen.ids, "printed": printed.getvalue()}


def rows_of(size):
    return lambda **keys: fs.ConcatSlicer(size, **keys)


def windows(**keys):
    return fs.SlidingSlicer((-1, -1, 5), pad_mode="partial", **keys)


def scheduled():
    model = built()
    rates = fs.LRScheduler(model, lambda step: fs.cosine_decay(step, 6, 0.5))
    return fitted(network_for(model, rows_of(2), merge_grad="batch", clip_norm=0.05), traces=[rates])


def counted_exchanges():
    model, sizes = built(), []
    if distributed.is_initialized():
        model.register_comm_hook(
            None, lambda state, bucket: sizes.append(bucket.buffer().numel()) or allreduce_hook(state, bucket)
        )
    return {**fitted(network_for(model, rows_of(1), merge_grad="batch")), "exchanges": sizes}


class Branching(nn.Module):
    """Only rows with a large first cell use one weight, no row uses another, and a third is sparse."""

    def __init__(self):
        super().__init__()
        self.net, self.rare, self.unused = net(), nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.table = nn.Embedding(2, 1, sparse=True)

    def forward(self, x):
        scores = self.net(x) * self.table((x[:, 0, :1] > 0).long())
        return scores * self.rare if x[0, 0, 0] > 1 else scores


def loaders():
    data = [fs.NumpyDataset(arrays(n, n)) for n in (9, 7)]
    size = 4 // (distributed.get_world_size() if distributed.is_initialized() else 1)
    samplers = [DistributedSampler(own, shuffle=False) if distributed.is_initialized() else None for own in data]
    train, held_out = (DataLoader(own, size, sampler=sampler) for own, sampler in zip(data, samplers, strict=True))
    return {
        **fitted(network_for(built()), train, held_out, None),
        "epochs": [getattr(own, "epoch", 2) for own in samplers],
    }


def by_hand():
    model, data = built(), arrays(7)
    network = network_for(model, rows_of(2), merge_grad="batch")
    for border in (5, 7, 0):
        own = slice(None) if not distributed.is_initialized() else slice(border, None) if rank() else slice(border)
        network.transform({key: rows[own] for key, rows in data.items()}, "train")
    return {"weights": weights(model)}


EQUAL = {
    "unsliced": lambda: fitted(network_for(built())),
    "unsliced, own loss": lambda: fitted(network_for(built(), custom=True)),
    "every 2 batches": lambda: fitted(network_for(built(), merge_grad=2)),
    "rows": lambda: fitted(network_for(built(), rows_of(2), merge_grad="batch")),
    "rows, own loss": lambda: fitted(network_for(built(), rows_of(2), True, merge_grad="batch"), num_process=1),
    "windows, own loss": lambda: fitted(network_for(built(), windows, True, merge_grad="batch")),
    "a step for each window": lambda: fitted(network_for(built(), windows, True, merge_grad=1)),
    "every 2 windows": lambda: fitted(network_for(built(), windows, merge_grad=2)),
    "batches of one": lambda: fitted(network_for(built(), custom=True), batch_size=1, epochs=1),
    "branches": lambda: fitted(
        network_for(built(Branching, find_unused_parameters=True), rows_of(1), merge_grad="batch")
    ),
    "scheduled and clipped": scheduled,
    "exchanges": counted_exchanges,
    "loaders": loaders,
    "by hand": by_hand,
}


def skipping(**keys):
    return fs.SlidingSlicer((1, -1, 4), skip=lambda piece: bool(piece.mean() < 0.3 * rank()), **keys)


def two_models():
    first, second = built(), built(lambda: nn.Conv1d(3, 3, 1), "second")
    ops = [
        fs.ModelOp(first, "x", "h"),
        fs.ModelOp(second, "h", "p"),
        fs.CrossEntropy(("p", "y"), "loss", from_logits=True),
    ]
    ops += [fs.UpdateOp(first, "loss", merge_grad=1, defer=True), fs.UpdateOp(second, "loss", merge_grad=2)]
    result = fitted(fs.Network(ops, slicers=[rows_of(1)(slice=("x", "y"), unslice="p"), fs.MeanUnslicer("loss")]))
    return {"weights": np.r_[result["weights"], weights(second)]}


def mixed():
    model = fs.build(lambda: wrapped(net()), "adam", mixed_precision=True)
    return fitted(network_for(model, rows_of(2), merge_grad="batch", clip_norm=1))


class StopsOneRank(fs.Trace):
    def on_batch_end(self, data):
        self.system.stop_training = self.system.rank == 1 and self.system.global_step == 4


def own_loaders():
    train = DataLoader(fs.NumpyDataset(arrays(3 + 6 * rank(), rank())), 2)
    return fitted(network_for(built()), train, DataLoader(fs.NumpyDataset(arrays(4)) if rank() else [], 2), None)


ALIKE = {
    "batch norm": lambda: fitted(
        network_for(built(lambda: net(0, lambda: nn.BatchNorm1d(4))), rows_of(2), merge_grad=1)
    ),
    "skips": lambda: fitted(network_for(built(), skipping, merge_grad=2)),
    "two models": two_models,
    "mixed precision": mixed,
    "stopped": lambda: fitted(network_for(built()), traces=[StopsOneRank()], epochs=5),
    "loaders of other lengths": own_loaders,
}


class Count(fs.Trace):
    def __init__(self, pools):
        super().__init__("id", "count", "eval")
        self.pools, self.count = pools, 0

    def on_batch_end(self, data):
        self.count += len(data["id"])

    def on_epoch_end(self, data):
        data.write_with_log("count", sum(self.system.gather(self.count)) if self.pools else self.count)


def other_rates():
    model = built()
    model.optimizer.param_groups[0]["lr"] += rank() / 10
    return fitted(network_for(model))


def one_unwrapped():
    plain, model = fs.build(net, "sgd", model_name="plain"), built()
    return fs.Network([fs.ModelOp(model, "x", "p"), fs.UpdateOp(plain, "loss")])


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fs.build(lambda: fully_shard(net(), mesh=init_device_mesh("cpu", (2,))), "sgd")


def flat_sharded():
    from torch.distributed.fsdp import FullyShardedDataParallel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fs.build(lambda: FullyShardedDataParallel(net(), device_id=torch.device("cpu")), "sgd")


def damaged():
    (folder := FOLDER / f"damaged {rank()}").mkdir()
    (folder / "checkpoint.zip").write_text("Not one.")
    return fitted(network_for(built()), traces=[fs.RestoreWizard(folder)])


def split_apart():
    data = fs.NumpyDataset(arrays(12))
    return fitted(network_for(built()), data, data.split(0.3, seed=rank()))


def apart():
    groups = [distributed.new_group([own]) for own in range(2)]
    return fitted(network_for(built(process_group=groups[rank()])))


def saved_by_hand():
    """Rank 0 comes late to the first call, and makes the second alone."""
    model = built()
    if rank():
        fs.load_model(loaded := net(5), fs.save_model(model, FOLDER / "by hand"))
    distributed.barrier()
    if not rank():
        fs.load_model(loaded := net(5), fs.save_model(model, FOLDER / "by hand"))
        fs.save_model(model, FOLDER / "by hand", save_optimizer=True)
    distributed.barrier()
    return {"loaded": weights(loaded), "weights": weights(model), "files": sorted(os.listdir(FOLDER / "by hand"))}


def resumed_on_other_shards():
    for seed in (0, 5 * rank()):
        train = DataLoader(fs.NumpyDataset(arrays(4, rank() + seed)), 2)
        fitted(
            network_for(built()),
            train,
            DataLoader(fs.NumpyDataset(arrays(2, rank())), 2),
            None,
            [fs.RestoreWizard(FOLDER / "shards")],
        )


def dropped():
    """The masks of dropout, and then a draw, when every rank has the same seed."""
    model, masks = built(lambda: net(0, nn.Dropout)), []
    model.module[1].register_forward_hook(lambda part, x, y: masks.append((y == 0).tolist()) if part.training else None)
    torch.manual_seed(0)
    fitted(network_for(model), fs.NumpyDataset(arrays(8)), batch_size=4)
    return {"masks": list(map(str, masks)), "afterwards": torch.rand(()).item()}


class AsksAlone(fs.Trace):
    def on_epoch_end(self, data):
        if self.system.rank == 0:
            self.system.gather(1)


DOUBTFUL = {
    "gathered alone": lambda: fitted(network_for(built()), traces=[AsksAlone()]),
    "idle ranks": lambda: fitted(network_for(built()), batch_size=1),
    "pooled": lambda: fitted(network_for(built()), traces=[Count(True)], epochs=1),
    "not pooled": lambda: fitted(network_for(built()), traces=[Count(False)]),
    "not wrapped": lambda: fitted(network_for(fs.build(net, "sgd"))),
    "one loader for all": lambda: fitted(network_for(built()), DataLoader(fs.NumpyDataset(arrays(4)), 2)),
    "other rates": other_rates,
    "other lengths": lambda: fitted(network_for(built()), fs.NumpyDataset(arrays(8 + rank()))),
    "other splits": split_apart,
    "other savers": lambda: fitted(network_for(built()), traces=[fs.RestoreWizard(FOLDER / "unused")] * rank()),
    "one unwrapped": one_unwrapped,
    "a part wrapped": lambda: fs.build(lambda: nn.Sequential(wrapped(net())), "sgd"),
    "static graph": lambda: built(static_graph=True),
    "fully_shard": sharded,
    "FullyShardedDataParallel": flat_sharded,
    "damaged": damaged,
    "apart": apart,
    "saved by hand": saved_by_hand,
    "other shards": resumed_on_other_shards,
    "dropout": dropped,
}


class Killer(fs.Trace):
    def on_batch_end(self, data):
        if self.system.rank == 1 and self.system.global_step == int(os.environ.get("KILL_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)


def long_run():
    """Dropout, jitter and two kinds of patches draw differently on each rank. Each has a folder, to show who writes."""
    seed, folder = int(os.environ.get("SEED", 0)), FOLDER / f"rank {rank()}"
    model = fs.build(lambda: wrapped(net(seed, nn.Dropout)), "adam", model_name="net")
    patches = fs.NestedSlicer(
        fs.PatchSlicer((..., 8), 2, ("x", "y"), "train", seed=3),
        fs.PatchSlicer((1, -1, 4), 2, ("x", "y"), "train", foreground="y"),
    )
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.CrossEntropy(("p", "y"), "loss", from_logits=True),
        fs.UpdateOp(model, "loss", merge_grad="batch"),
    ]
    network = fs.Network(ops, slicers=[patches, fs.MeanUnslicer("loss", "train")])
    rng = np.random.default_rng([seed, rank()])
    traces = [
        fs.LRScheduler(model, lambda step: fs.cosine_decay(step, 12, 0.05)),
        fs.RestoreWizard(folder / "state"),
        fs.BestModelSaver(model, folder, load_best_final=True),
        fs.ModelSaver(model, folder, max_to_keep=2),
        fs.CSVLogger(folder / "log.csv"),
        fs.TensorBoard(folder / "board"),
        fs.Traceability(folder / "record"),
        Killer(),
    ]
    return fitted(
        network, traces=traces, epochs=4, ops=fs.LambdaOp(lambda x: x + rng.normal(0, 0.1, x.shape), "x", "x")
    )


def seeded_alike():
    """What each source of chance gives, when every rank has the same seeds."""
    found = {}
    for kind in ("indexed", "loader"):
        random.seed(0), np.random.seed(0), (model := built()), torch.manual_seed(0)
        draws = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}
        draws["held"] = np.random.default_rng(0).random

        def drawing(kind=kind, draws=draws):
            for name, draw in draws.items():
                found.setdefault(f"{kind} {name}", []).append(draw())
            return np.arange(1000, dtype="float32") * np.ones((2, 1), "float32")

        def placed(x, kind=kind):
            found.setdefault(f"{kind} patches", []).append(x[0, 0, 0].item())
            return x / 1000

        data = fs.NumpyDataset({"id": np.arange(4) + rank() * (kind == "loader")})
        ops = [fs.LambdaOp(placed, "x", "x"), fs.ModelOp(model, "x", "p"), fs.LambdaOp(torch.mean, "p", "loss")]
        slicers = [fs.PatchSlicer((..., 4), 1, "x"), fs.MeanUnslicer("loss")]
        source = {"train_data": data, "batch_size": 2} if kind == "indexed" else {"train_data": DataLoader(data)}
        pipeline = fs.Pipeline(**source, ops=fs.LambdaOp(drawing, outputs="x"))
        fs.Estimator(pipeline, fs.Network([*ops, fs.UpdateOp(model, "loss")], slicers=slicers), 2).fit(warmup=False)
        found[f"{kind} afterwards"] = random.random()
    return found


def outcome(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", fs.SlicingWarning)
        if name == "batches of one":
            warnings.filterwarnings("ignore", ".*never get a row")
        try:
            return {**EQUAL, **ALIKE, **DOUBTFUL, "long": long_run, "seeded alike": seeded_alike}[name]()
        except (fs.SlicingError, fs.SlicingWarning) as error:
            return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for job in sys.argv[2:]:
        (FOLDER / f"{job}.{rank()}.pickle").write_bytes(pickle.dumps(outcome(job)))
    distributed.destroy_process_group()
    os._exit(0)  # gloo's threads outlive the group, and may abort an interpreter that is shutting down.
