"""What a run trains on and what it minimises, so that a checkpoint is resumed only by the same job."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from fe_slicing.config._filters import current, ever_scheduled
from fe_slicing.estimator._fingerprint import Fingerprint, Reading, fingerprint, first_difference
from fe_slicing.estimator._generators import reseeder
from fe_slicing.estimator._rates import LRScheduler
from fe_slicing.estimator._recipe import Recipe, is_alike, leading_to_updates, settings_of, wiring
from fe_slicing.estimator._sources import is_indexed
from fe_slicing.network._ops import Op

# A fingerprint leaves out whatever differs between passes over the data. Two passes can miss a random transform that is
# rarely applied and cannot be seeded, so more passes are made before a checkpoint is refused.
_PASSES_BEFORE_REFUSING = 12


class _Use(NamedTuple):
    """A dataset in one mode, with the ops that lead to an update. `epoch` is when this combination first runs."""

    mode: str
    ds_id: str
    epoch: int
    source: Any
    ops: list[Op]


class Job:
    """Records what a run trains on, and compares that with a checkpoint's record.

    It is made when `fit` starts, but reads data only when a checkpoint is saved or resumed.
    """

    def __init__(self, system: Any) -> None:
        self._system = system
        ops = ever_scheduled(system.network.ops)
        self._settings = {id(op): settings_of(op) for op in ops}
        self._rates = self._current_rates()
        self._uses: list[_Use] = []
        self._numbers: dict[Any, int] = {}
        self._epochs: list[list[int]] = []  # For each epoch, the indices into `_uses` of the datasets that it runs.
        self._fingerprints: dict[int, Fingerprint] = {}

    def _optimizers(self) -> Iterator[tuple[str, Any, Any]]:
        """For each optimizer: its name in a checkpoint, its model, and the optimizer."""
        for number, (_, model, optimizers) in enumerate(self._system._trained()):
            yield from ((f"optimizer {at} of model {number}", model, own) for at, own in enumerate(optimizers))

    def _current_rates(self) -> Recipe:
        found = {}
        for name, _, optimizer in self._optimizers():
            with contextlib.suppress(TypeError, KeyError):  # Some optimizers have no rate.
                groups = getattr(optimizer, "param_groups", None) or [{"lr": optimizer.learning_rate}]
                found[name] = [float(group["lr"]) for group in groups]
        return found

    def _reach(self, epochs: int) -> None:
        pipeline, network = self._system.pipeline, self._system.network
        for epoch in range(len(self._epochs) + 1, epochs + 1):
            numbers = []
            for mode in ("train", "eval"):
                for ds_id, source in pipeline._sources(mode, epoch).items():
                    ops = leading_to_updates(current(network.ops, mode, epoch, ds_id))
                    name = (mode, ds_id, *map(id, [source, *ops, *current(pipeline.ops, mode, epoch, ds_id)]))
                    if name not in self._numbers:
                        self._numbers[name] = len(self._uses)
                        self._uses.append(_Use(mode, ds_id, epoch, source, ops))
                    numbers.append(self._numbers[name])
            self._epochs.append(numbers)

    def _read(self, use: _Use, passes: int = 2) -> Fingerprint:
        system = self._system
        network, pipeline = system.network, system.pipeline
        readers = ever_scheduled([*network.ops, *network.pops, *system.traces])
        direct = {*(key for own in readers for key in own.inputs), *system._logged}
        keys = direct.union(*(op.inputs for op in ever_scheduled(pipeline.ops)))
        keys.update(key for slicer in ever_scheduled(network.slicers) for key in slicer.slice_inputs)
        ops, prepare = pipeline._preparer(use.mode, use.epoch, use.ds_id)
        text_keys = {key for op in use.ops for key in op.inputs}
        with system._unobserved():
            reseed = partial(reseeder(list(system._generators().values()), all_alike=True), 0)
            return fingerprint(use.source, Reading(prepare if ops else _as_it_is, reseed, keys, text_keys), passes)

    def _fingerprint(self, number: int) -> Fingerprint:
        if number not in self._fingerprints:
            self._fingerprints[number] = self._read(self._uses[number])
        return self._fingerprints[number]

    def record(self, epochs: int) -> dict[str, Any]:
        """The job as plain data, for a checkpoint.

        A setting that has changed since the start, such as an annealed weight, is left out.
        """
        # Include epoch 1 even at the start, so that its data is read before a trace can change it.
        self._reach(max(epochs, 1))
        uses = [
            {
                "mode": use.mode,
                "ds_id": use.ds_id,
                "data": self._fingerprint(number),
                "wiring": wiring(use.ops, self._system.network.models),
                "settings": [_unchanged(self._settings.get(id(op), {}), settings_of(op)) for op in use.ops],
            }
            for number, use in enumerate(self._uses)
        ]
        rates = _unchanged(self._rates, self._current_rates())
        return {"ranks": self._system.world_size, "rates": rates, "uses": uses, "epochs": self._epochs[:epochs]}

    def difference(self, saved: Mapping[str, Any], with_rates: bool) -> str | None:
        """Describe the first difference between the checkpoint's finished epochs and the same epochs of this job."""
        if self._system.rank and saved["ranks"] != self._system.world_size:
            return None  # With another number of ranks, each rank's share differs, so only rank 0 compares.
        self._reach(max(len(saved["epochs"]), 1))
        found = itertools.chain(self._in_epochs(saved), self._in_rates(saved["rates"]) if with_rates else ())
        return next(found, None)

    def _in_rates(self, saved: Recipe) -> Iterator[str]:
        models = [trace._model for trace in ever_scheduled(self._system.traces) if isinstance(trace, LRScheduler)]
        scheduled = {name for name, model, _ in self._optimizers() if any(model is own for own in models)}
        for name, rates in saved.items():
            now: Any = self._rates.get(name, rates)
            if not is_alike(rates, now) and not (name in scheduled and is_alike(_ratios(rates), _ratios(now))):
                yield (
                    f"The learning rate of {name} was {rates}, and is now {now}. Resuming restores the saved rate, so "
                    "set a new one with an LRScheduler. Groups of weights keep their saved ratio"
                )

    def _in_epochs(self, saved: Mapping[str, Any]) -> Iterator[str]:
        compared = set()
        for epoch, (theirs, ours) in enumerate(zip(saved["epochs"], self._epochs, strict=False), 1):
            then = {(saved["uses"][n]["mode"], saved["uses"][n]["ds_id"]): n for n in theirs}
            now = {(self._uses[n].mode, self._uses[n].ds_id): n for n in ours}
            before, after = (sorted(ds_id for mode, ds_id in own if mode == "train") for own in (then, now))
            if before != after:
                yield f"Epoch {epoch} trained on the datasets {before}, and would now train on {after}"
            for name in (name for name in then if name in now and (then[name], now[name]) not in compared):
                compared.add((then[name], now[name]))
                yield from self._in_ops(saved["uses"][then[name]], self._uses[now[name]])
                # A loader may hold only its rank's part of the data.
                if saved["ranks"] == self._system.world_size or is_indexed(self._uses[now[name]].source):
                    yield from self._in_data(saved["uses"][then[name]]["data"], now[name])

    def _in_ops(self, saved: Mapping[str, Any], use: _Use) -> Iterator[str]:
        lines = wiring(use.ops, self._system.network.models)
        for saved_line, line in itertools.zip_longest(saved["wiring"], lines, fillvalue="nothing"):
            if saved_line != line:
                yield f"It was trained through {saved_line}, where this Network has {line}"
        for op, then in zip(use.ops, saved["settings"], strict=False):
            now = self._settings.get(id(op), {})
            for name in (name for name in then if name in now and not is_alike(then[name], now[name])):
                yield (
                    f"The {type(op).__name__} that writes {op.outputs} has changed in {name}, from "
                    f"{str(then[name])[:200]} to {str(now[name])[:200]}"
                )

    def _in_data(self, saved: Fingerprint, number: int) -> Iterator[str]:
        use = self._uses[number]
        if first_difference(saved, self._fingerprint(number)) is None:
            return
        self._fingerprints[number] = self._read(use, _PASSES_BEFORE_REFUSING)
        if (name := first_difference(saved, self._fingerprints[number])) is not None:
            yield (
                f"The {use.mode} data{f' {use.ds_id!r}' if use.ds_id else ''} differs in {name}. If it is drawn or "
                "split at random, give that a seed"
            )


def _ratios(rates: list[float]) -> list[float]:
    return [rate / max(rates) if max(rates) else 1.0 for rate in rates]


def _as_it_is(sample: Any) -> Any:
    return sample


def _unchanged(at_start: Recipe, now: Recipe) -> Recipe:
    return {name: value for name, value in at_start.items() if name in now and is_alike(value, now[name])}
