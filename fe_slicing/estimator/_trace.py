"""The Trace base class, and the data that traces share."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from fe_slicing.config._filters import Filter, parse_ds_ids, parse_modes
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.network._ops import Names, names


class Data(ChainMap[str, Any]):
    """A batch's or an epoch's values, together with what traces have written."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        super().__init__({}, {}, dict(values or {}))

    def write_with_log(self, key: str, value: Any) -> None:
        """Hand a value to later traces, and to the log and the summary."""
        self.maps[1].pop(key, None)
        self.maps[0][key] = value

    def write_without_log(self, key: str, value: Any) -> None:
        """Hand a value to later traces only."""
        self.maps[0].pop(key, None)
        self.maps[1][key] = value

    def read_logs(self) -> dict[str, Any]:
        return dict(self.maps[0])

    def __missing__(self, key: str) -> Any:
        raise MissingKeyError(
            f"A trace reads the key {key!r}, but the keys present are {list(self)}. List it in the trace's inputs."
        )


@traceable()
class Trace:
    """Watches or steers training. Override any of the `on_` methods; `self.system` holds the run's state.

    Each method gets `data`, which has `data[key]`, `data.write_with_log(key, value)` and
    `data.write_without_log(key, value)`. A trace runs after the traces that write its inputs.

    Args:
        inputs: The keys that it reads. Only these are sure to be merged and kept.
        outputs: The keys that it writes.
        mode: The modes in which it is on.
        ds_id: The datasets whose batches it sees.

    Example:
        >>> class Rows(fs.Trace):
        ...     def on_batch_end(self, data): print("rows:", len(data["x"]))
        >>> pipeline = fs.Pipeline(fs.NumpyDataset({"x": np.arange(3)}), batch_size=2)
        >>> fs.Estimator(pipeline, fs.Network([]), 1, traces=[Rows("x")], log_steps=None).fit()
        rows: 2
        rows: 1
    """

    system: Any
    _runs_last = 0  # Higher values run later. Within an epoch, a trace still follows those that write its inputs.
    _reads_every_batch = True  # If False, the trace reads only the means of its inputs, at the end of an epoch.
    _needs_its_mode = False
    # Whether the trace communicates with the other ranks. Then every rank must have it, and its outputs already agree.
    _pools_itself = False

    def __init__(self, inputs: Names = None, outputs: Names = None, mode: Filter = None, ds_id: Filter = None) -> None:
        self.inputs, self.outputs = names(inputs, "inputs"), names(outputs, "outputs")
        self.mode, self.ds_id = parse_modes(mode), parse_ds_ids(ds_id)

    def _attach(self, system: Any) -> None:
        self.system = system

    def _before_fit(self) -> None:
        """Runs once the keys have been checked, and before any `on_begin`."""

    def _still_stops(self) -> bool:
        """Whether this trace would still stop a restored run that had been stopped."""
        return False

    def _after_begin(self) -> None:
        """Runs after every `on_begin`, once a checkpoint has been accepted and restored."""

    def _after_fit(self) -> None:
        """Runs after every `on_end` of `fit`."""

    def _after_epoch(self) -> None:
        """Runs once the epoch is complete, evaluation and logging included."""

    def on_begin(self, data: Data) -> None:
        """Runs once, before the first epoch."""

    def on_epoch_begin(self, data: Data) -> None:
        """Runs before each mode of each epoch."""

    def on_batch_begin(self, data: Data) -> None:
        """Runs before each batch, which is in `data`."""

    def on_batch_end(self, data: Data) -> None:
        """Runs after each batch, with the batch and the Network's outputs in `data`."""

    def on_epoch_end(self, data: Data) -> None:
        """Runs after each mode of each epoch, with the mean losses and the metrics in `data`."""

    def on_end(self, data: Data) -> None:
        """Runs once, after the last epoch."""


def without_ds_id(key: str) -> str:
    return key.partition("|")[0]


def in_running_order(traces: Sequence[Trace]) -> list[Trace]:
    """The traces in the given order, except that each comes after the traces that write its inputs."""
    waiting, ordered = sorted(traces, key=lambda trace: trace._runs_last), []
    while waiting:
        for position, trace in enumerate(waiting):
            pending = {without_ds_id(key) for other in waiting if other is not trace for key in other.outputs}
            if not pending & ({without_ds_id(key) for key in trace.inputs} - set(trace.outputs)):
                ordered.append(waiting.pop(position))
                break
        else:
            raise SlicingError(f"The traces {waiting} each wait for another's outputs. Rename one of those keys.")
    return ordered
