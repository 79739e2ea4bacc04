"""Running a stage's ops on the pieces of one batch."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import trainer_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._job import Job, resolve
from fe_slicing.engine._sweep import Model, sweep_into_memory
from fe_slicing.engine._workers import Workers
from fe_slicing.errors import settled
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.layers._layerwise import Layerwise
from fe_slicing.network._model_op import ModelOp
from fe_slicing.network._ops import Op
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.store._bounded import in_blocks


class Resources(NamedTuple):
    """The arguments of a Network that apply only where nothing is trained. `sliced` explains them."""

    workers: int = 1
    memory: int | None = None
    pad_calls: bool = False


def reading_for(place: Place) -> ReadOptions:
    return ReadOptions(gradients=False, bound_for=place, framework=place.backend)


@dataclass(eq=False)
class BatchRunner:
    """The `Runner` of one batch.

    `fn` holds the stage's ops. `owner` outlives the batch, and records which one-time checks they have passed.
    """

    fn: Sequence[Op]
    slicers: Sequence[KeyedSlicer]
    model: Model
    pieces_place: Place
    join: str | None
    origin: str | None
    resources: Resources
    owner: object
    progress: bool = False

    def __post_init__(self) -> None:
        self.slices_per_call = self.model.slices_per_call
        self.workers = self.thread_count = self.resources.workers
        vars(self)["_fe_settled"] = settled(self.owner)

    def merged(self, data: Data) -> dict[Key, Any]:
        backend = self.pieces_place.backend
        with backend.no_gradients() if backend else contextlib.nullcontext(), self._in_inference():
            if self.resources.memory is not None:
                return in_blocks(self, data, self.resources.memory)[1]
            job = self.resolve(data, bound_for=self.pieces_place)
            with self.threads(job) as workers:
                return sweep_into_memory(job, self.model, workers)

    @contextlib.contextmanager
    def _in_inference(self) -> Iterator[None]:
        """With several workers, put the models in inference mode once, before any thread starts.

        Otherwise each op would switch its model's mode, and might switch it back while another thread runs the model.
        """
        with contextlib.ExitStack() as stack:
            for op in (op for op in self.fn if isinstance(op, ModelOp) and self.workers > 1):
                model = op.model.model if isinstance(op.model, Layerwise) else op.model
                if (trainer := trainer_of(model)) is not None:
                    if model is not op.model:
                        stack.enter_context(trainer.keeping_mode(model))
                    trainer.start_inference(model)
            yield

    def resolve(self, data: Data, *, bound_for: Place | None) -> Job:
        reading = replace(reading_for(self.pieces_place), bound_for=bound_for)
        return resolve(self.slicers, data, reading, self.join, self.origin)

    def place(self) -> Place:
        return self.pieces_place

    def model_for(self, job: Job) -> Model:
        return self.model

    def threads(self, job: Job) -> contextlib.AbstractContextManager[Workers | None]:
        return contextlib.nullcontext() if self.workers == 1 else Workers(self.workers, self)
