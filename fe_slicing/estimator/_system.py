"""The state of a run, and saving and restoring it."""

import contextlib
import copy
import itertools
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fe_slicing._files import local_path
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._random import global_states, set_global_states
from fe_slicing.backend._registry import trainer_of
from fe_slicing.backend._training import Ranks
from fe_slicing.config._filters import ever_scheduled
from fe_slicing.errors import SlicingError
from fe_slicing.estimator import _checkpoint as checkpoint
from fe_slicing.estimator import _held as held
from fe_slicing.estimator._attributes import AsMade, own_attributes, plain_attributes, put_back
from fe_slicing.estimator._generators import generators_in
from fe_slicing.estimator._job import Job
from fe_slicing.estimator._ledger import Ledger, read_copy
from fe_slicing.network._build import optimizers_of
from fe_slicing.network._network import ranks_of
from fe_slicing.slicer._keys import slicers_in


def loggable(value: Any) -> Any:
    """A tensor as a Python number or a NumPy array. Anything else stays as it is."""
    if registry.find(value) is None:
        return value
    array = to_number(value)
    return array.item() if array.size == 1 else array.copy()


class Summary:
    """What was logged: `history[mode][key][step]`."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.history: dict[str, dict[str, dict[int, Any]]] = defaultdict(partial(defaultdict, dict))

    def __repr__(self) -> str:
        return f"<Summary {self.name!r} of { ({mode: list(keys) for mode, keys in self.history.items()}) }>"


class System:
    """What traces see as `self.system`.

    Attributes:
        global_step: How many training batches have begun, however many pieces each had.
        epoch_idx: The current epoch, from 1.
        batch_idx: The current batch within this epoch, mode and dataset, from 1.
        mode: The current mode.
        ds_id: The current dataset's id.
        total_epochs: How many epochs `fit` runs.
        stop_training: Set it to end training after the current batch.
        network: The Network.
        pipeline: The Pipeline.
        summary: What has been logged.
        rank: This process's number among those that train together, from 0.
        world_size: How many processes train together.
    """

    stop_training: bool

    def __init__(self, pipeline: Any, network: Any, traces: list[Any], total_epochs: int) -> None:
        self.pipeline, self.network, self.traces, self.total_epochs = pipeline, network, traces, total_epochs
        self._survey: list[Any] = []
        self._logged: list[str] = []  # The losses and the monitored keys.
        self._is_idle = False  # Whether only other ranks have rows of this batch.
        self._run = uuid.uuid4().hex  # The run's id. A resumed run takes the id in its checkpoint.
        self._job: Job | None = None
        self._allows_changes = False
        self._gathers = 0  # How often users' code has called `gather`.
        self._as_made = {name: AsMade(item) for name, item in self._stateful().items()}
        self._reset()

    @property
    def _ranks(self) -> Ranks:
        return ranks_of(self.network)

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.size

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. All ranks must call it at the same point, such as in `on_epoch_end`."""
        self._gathers += 1
        return self._ranks.gather(value, is_users=True)

    def _stops(self) -> bool:
        """Whether to stop. A trace may have set `stop_training` on just one rank, so this shares it with all."""
        self.stop_training = any(self._ranks.gather(bool(self.stop_training)))
        return self.stop_training

    def _reset(self) -> None:
        self.global_step = self.epoch_idx = self.batch_idx = 0
        self.mode: str | None = None
        self.ds_id = ""
        self.stop_training = False
        self.summary = Summary()
        self._epochs_done = 0
        self._loaded: dict[str, Any] | None = None
        self._loaded_held: dict[str, Any] = {}
        self._unchecked_job: dict[str, Any] | None = None  # The job that `load_state` read. `fit` has yet to check it.
        self._has_trained = self._is_resumed = False
        self._ledger = Ledger()
        self._last_held: dict[str, Any] = {}
        self._remade: set[str] = set()  # Paths of held objects that their owners replace each epoch.

    def _stateful(self) -> dict[str, Any]:
        """Slicers, ops and traces, under names such as "Dice 0".

        Each class is numbered separately, so that adding an object of another class changes no name in a checkpoint.
        """
        found: dict[str, Any] = {}
        network = self.network
        for item in ever_scheduled([*network.slicers, *network.ops, *network.pops, *self.pipeline.ops, *self.traces]):
            for part in _with_levels(item):
                name = type(part).__name__
                found[f"{name} {sum(key.startswith(f'{name} ') for key in found)}"] = part
        return found

    def _trained(self) -> list[tuple[Any, Any, list[Any]]]:
        models = [(trainer, model) for model in self.network.models if (trainer := trainer_of(model))]
        return [(trainer, model, optimizers_of(model)) for trainer, model in models]

    def _held(self) -> dict[str, Any]:
        """The schedulers, generators and similar objects that slicers, ops and traces hold, by attribute path."""
        saved = {id(part) for _, model, optimizers in self._trained() for part in (model, *optimizers)}
        attributes = {name: own_attributes(item) for name, item in self._stateful().items()}
        return {path: item for path, item in held.find(attributes) if id(item) not in saved}

    def _generators(self) -> dict[str, Any]:
        return generators_in(
            {**dict(enumerate(self.pipeline._all_sources())), "ops": ever_scheduled(self.pipeline.ops)}
        )

    def _random_state(self) -> dict[str, Any]:
        return {**global_states(list(self.pipeline._all_sources())), "data": held.states(self._generators())}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_global_states(state, list(self.pipeline._all_sources()))
        held.restore(self._generators(), state.get("data", {}))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """On exit, restore the random state and the plain attributes, such as counters, of slicers, ops and traces.

        A check can then read batches without affecting the run.
        """
        randomness = self._random_state()
        attributes = [(item, plain_attributes(item)) for item in self._stateful().values()]
        saved = [(item, copy.deepcopy(values)) for item, values in attributes]
        try:
            yield
        finally:
            self._set_random_state(randomness)
            for (item, before), (_, values) in zip(saved, attributes, strict=True):
                for name, value in values.items():
                    put_back(item, name, value, before[name])

    def save_state(self, save_dir: str | os.PathLike[str]) -> None:
        """Write weights, optimizers, progress, random state, and the state of slicers, ops and traces.

        Another run's checkpoint in `save_dir` is kept as `checkpoint_earlier_<n>.zip`; to load it, pass its path to
        `load_state`. With several ranks, all must call this method, and rank 0 writes.
        """
        own = {
            "job": self._current_job().record(self._epochs_done),
            "remade": sorted(self._remade),
            "random": self._random_state(),
            "objects": {name: plain_attributes(item) for name, item in self._stateful().items()},
            "made": {name: made.record() for name, made in self._as_made.items()},
            "held": held.states(self._held()),
        }
        others = self._ranks.gather(own if self.rank else None)[1:]
        self._ranks.from_first(partial(self._write, save_dir, {**own, **({"ranks": others} if others else {})}))

    def _write(self, save_dir: str | os.PathLike[str], by_rank: dict[str, Any]) -> None:
        history = {
            mode: {
                key: {step: v for step, v in steps.items() if checkpoint.is_plain_data(v)}
                for key, steps in keys.items()
            }
            for mode, keys in self.summary.history.items()
        }
        state = {
            "progress": [self.global_step, self.epoch_idx, self._epochs_done, self.stop_training],
            "run": self._run,
            "has_trained": self._has_trained,
            "files": self._ledger.notes,
            "history": history,
            "shuffle_seed": self.pipeline._seed,
            "layout": self._layout(),
            "models": [trainer.state(model, optimizers) for trainer, model, optimizers in self._trained()],
        }
        checkpoint.write(local_path(save_dir), {**state, **by_rank})

    def _layout(self) -> list[list[str]]:
        return [
            [*trainer.layout(model), *(type(o).__name__ for o in optimizers)]
            for trainer, model, optimizers in self._trained()
        ]

    def load_state(self, load_dir: str | os.PathLike[str]) -> None:
        """Restore what `save_state` wrote. If it is damaged or from other models, nothing is changed.

        `fit` then continues from there, provided that the data, the loss and the layers are the same. With several
        ranks, all must call this method, and rank 0 reads. If there are more ranks than were saved, the extra ones get
        the state of rank 0.
        """
        state = self._read(local_path(load_dir))
        self._restore(state)
        self._unchecked_job = state.get("job")

    def _resume(self, directory: Path) -> bool:
        """Like `load_state`, but the job is compared before anything changes. False if the run is to start afresh."""
        state = self._read(directory)
        if "job" in state and not self._allows_changes:
            # Skip the learning rates if this same Estimator wrote the checkpoint: they are no longer the initial ones.
            difference = self._difference(state["job"], with_rates=checkpoint.run_of(state) != self._run)
            if difference and not state["job"]["epochs"]:  # The checkpoint has no finished epoch, so nothing is lost.
                self._run, self._ledger = checkpoint.run_of(state), Ledger(state["files"])
                return False
            _refuse_other_job(f"The checkpoint in {directory}", difference)
        self._restore(state)
        return True

    def _current_job(self) -> Job:
        self._job = self._job or Job(self)
        return self._job

    def _difference(self, job: dict[str, Any], with_rates: bool) -> str | None:
        return next(filter(None, self._ranks.gather(self._current_job().difference(job, with_rates))), None)

    def _read(self, load_dir: Path) -> dict[str, Any]:
        """This rank's state, once it is known to fit the models."""

        def read() -> dict[str, Any]:
            state = checkpoint.read(load_dir)
            return {**state, "files": {**state.get("files", {}), **read_copy(load_dir)}}

        state = self._ranks.from_first(read)
        if 0 < self.rank <= len(state.get("ranks", ())):
            state.update(state["ranks"][self.rank - 1])
        theirs, ours = (
            [line for model in layout for line in (*model, "its end")] for layout in (state["layout"], self._layout())
        )
        for saved, current in itertools.zip_longest(theirs, ours, fillvalue="nothing"):
            if saved != current and not (current.endswith(" ") and saved.startswith(current)):
                raise SlicingError(
                    f"The checkpoint in {load_dir} is from other models or optimizers: it has {saved} where this "
                    f"Network has {current}. It has been left as it is. Choose another directory."
                )
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        for (trainer, model, optimizers), saved in zip(self._trained(), state["models"], strict=True):
            trainer.restore(model, optimizers, saved)
        self.global_step, self.epoch_idx, self._epochs_done, self.stop_training = state["progress"]
        self.summary = Summary(self.summary.name)
        for mode, keys in state["history"].items():
            self.summary.history[mode].update(keys)
        self.pipeline._seed = state["shuffle_seed"]
        self._run, self._has_trained = checkpoint.run_of(state), state.get("has_trained", bool(self.global_step))
        self._ledger, self._unchecked_job = Ledger(state["files"], is_complete="job" in state), None
        self._remade, self._is_resumed = set(state.get("remade", ())), True
        self._set_random_state(state["random"])
        self._loaded = {name: dict(attributes) for name, attributes in state["objects"].items()}
        for name, made in self._as_made.items():
            for setting in made.settings_in(state.get("made", {}).get(name)):
                self._loaded.get(name, {}).pop(setting, None)
        self._loaded_held = state.get("held", {})
        self._restore_objects()

    def _restore_objects(self) -> None:
        for name, item in self._stateful().items():
            for attribute, value in (self._loaded or {}).get(name, {}).items():
                put_back(item, attribute, vars(item).get(attribute), copy.deepcopy(value))
        if self._loaded is not None:
            held.restore(self._held(), self._loaded_held)

    def _finish_loading(self) -> None:
        """Restore the loaded attributes again, since traces reset them in `on_begin`.

        Then check that the run can resume.
        """
        if self._loaded is None:
            return
        if self._unchecked_job is not None and not self._allows_changes:
            # A rate that was set after `load_state` stays in force, so it may differ.
            _refuse_other_job("The checkpoint that was loaded", self._difference(self._unchecked_job, with_rates=False))
        self._restore_objects()
        # A stopped run may go on if EarlyStopping stopped it, or if the caller allows changes. It stays stopped if a
        # trace would still stop it under its current settings.
        was_patience = any(attributes.get("_has_stopped") for attributes in self._loaded.values())
        if self.stop_training and (was_patience or self._allows_changes):
            self.stop_training = any(trace._still_stops() for trace in ever_scheduled(self.traces))
        owners, missing = self._stateful(), self._loaded_held.keys() - self._held().keys() - self._remade
        lost = sorted(path for path in missing if path.partition(".")[0] in owners)
        goes_on = self._epochs_done < self.total_epochs and not self.stop_training
        if (lost := next(filter(None, self._ranks.gather(lost)), [])) and goes_on and not self._allows_changes:
            raise SlicingError(
                f"The checkpoint has the state of {lost}, which do not exist yet, and so would start afresh. Make "
                "them in __init__ or on_begin. If they are meant to start afresh, call fit(allow_changes=True)."
            )
        self._loaded = self._unchecked_job = None

    def _note_remade(self) -> None:
        """After each epoch, note which held objects were replaced since the previous epoch.

        Their owners make them anew, so they need no restoring when the run resumes.
        """
        now = self._held()
        self._remade.update(path for path, item in now.items() if self._last_held.get(path, item) is not item)
        self._last_held = now


def _refuse_other_job(checkpoint_name: str, difference: str | None) -> None:
    if difference is not None:
        raise SlicingError(
            f"{checkpoint_name} is from another job. {difference}. For a new run, choose another directory. To go on "
            "from this checkpoint regardless, call fit(allow_changes=True)."
        )


def _with_levels(item: Any) -> list[Any]:
    return [item, *(part for level in slicers_in(item) for part in _with_levels(level))]
