"""What a sweep in blocks needs of its caller, which is a sliced function or one batch of a Network."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from fe_slicing.backend._places import Place
from fe_slicing.engine._job import Job
from fe_slicing.engine._sweep import Model
from fe_slicing.engine._workers import Workers
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer


class Runner(Protocol):
    """The attributes are those of `sliced`. The model's weights and state can be reached from `fn`."""

    fn: Any
    slicers: Sequence[KeyedSlicer]
    slices_per_call: int | str
    workers: int
    progress: bool

    @property
    def thread_count(self) -> int:
        """How many threads call the model."""

    def resolve(self, data: Data, *, bound_for: Place | None) -> Job: ...

    def place(self) -> Place:
        """Where the pieces go."""

    def model_for(self, job: Job) -> Model: ...

    def threads(self, job: Job) -> contextlib.AbstractContextManager[Workers | None]: ...
