"""Ops: steps that read some keys of a batch and write others."""

import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from fe_slicing.backend._registry import never_rewritten
from fe_slicing.config._arguments import is_many, keys
from fe_slicing.config._filters import Filter, parse_ds_ids, parse_modes
from fe_slicing.config._traceable import traceable
from fe_slicing.errors import MissingKeyError, SlicingError

Names = str | Iterable[str] | None
State = MutableMapping[str, Any]


def names(value: Names, argument: str) -> list[str]:
    found = keys(value, argument)
    if not all(isinstance(key, str) for key in found):
        raise TypeError(f"{argument} takes the names of keys, but got {value!r}.")
    return [str(key) for key in found]


@traceable()
class Op:
    def __init__(self, inputs: Names = None, outputs: Names = None, mode: Filter = None, ds_id: Filter = None) -> None:
        self.inputs, self.outputs = names(inputs, "inputs"), names(outputs, "outputs")
        self.mode, self.ds_id = parse_modes(mode), parse_ds_ids(ds_id)
        self.in_list, self.out_list = is_many(inputs) or inputs is None, is_many(outputs)

    @never_rewritten
    def forward(self, data: Any, state: State) -> Any:
        """Compute the outputs. By default they are the inputs.

        Args:
            data: The value of the one input key, or a list if `inputs` was given as a list.
            state: Has "mode", "epoch" and "ds_id".

        Returns:
            The value of the one output key, or a list if `outputs` was given as a list.
        """
        return data

    def _data(self, values: list[Any]) -> Any:
        return values if self.in_list else values[0]

    def _written(self, result: Any) -> dict[str, Any]:
        """What `forward` returned, by output key."""
        outputs, name = self.outputs, type(self).__name__
        if not outputs:
            return {}
        if not self.out_list:
            return {outputs[0]: result}
        if isinstance(result, Mapping) and set(result) == set(outputs):
            return {key: result[key] for key in outputs}
        values = result if isinstance(result, list | tuple) else [result]
        if len(values) != len(outputs) or isinstance(result, Mapping):
            came = f"the keys {list(result)}" if isinstance(result, Mapping) else f"{len(values)} value(s)"
            raise SlicingError(f"{name} has the outputs {outputs}, but gave {came}. Name one output for each value.")
        return dict(zip(outputs, values, strict=True))

    def _missing(self, key: str, present: Iterable[Any]) -> MissingKeyError:
        return MissingKeyError(
            f"{type(self).__name__} reads the key {key!r}, but the keys present are {list(present)}. "
            "Add it to the batch, or give the op a mode in which it is there."
        )


class TensorOp(Op):
    """An op in a Network. It works on tensors of the model's framework, one piece at a time.

    Args:
        inputs: The key or keys to read.
        outputs: The key or keys to write.
        mode: The modes in which it is on, such as "eval" or "!infer". None means all.
        ds_id: The datasets for which it is on, such as "ct" or "!ct". None means all.

    Example:
        >>> class Double(fs.TensorOp):
        ...     def forward(self, data, state): return 2 * data
        >>> fs.Network([Double("x", "y")]).transform({"x": np.arange(3)}, "infer")["y"]
        array([0, 2, 4])
    """

    def build(self, framework: str, device: Any = None) -> None:
        """Make whatever the op needs in the models' framework. A Network calls it once, when it is made.

        Args:
            framework: "torch" or "tf"; or "np" if the Network has no model of either.
            device: Where the pieces will be, if that is known.
        """


def build_op(op: TensorOp, framework: str, device: Any) -> None:
    """Call the op's `build` if it takes a framework. An op that is also a Keras layer has an unrelated `build`."""
    names = list(inspect.signature(op.build).parameters) if inspect.ismethod(op.build) else []
    if names[:1] == ["framework"]:
        op.build(framework, device) if names[1:] else op.build(framework)


class NumpyOp(Op):
    """An op on NumPy arrays: on each sample in a Pipeline, or on the whole merged batch in `pops`.

    It takes the same arguments as TensorOp.

    Example:
        >>> class Labels(fs.NumpyOp):
        ...     def forward(self, data, state): return data.argmax(axis=1)
        >>> fs.Network([], pops=[Labels("x", "y")]).transform({"x": np.eye(2)}, "infer")["y"]
        array([0, 1])
    """


class LambdaOp(TensorOp, NumpyOp):
    """Calls `fn` with the inputs as its arguments. It serves as a TensorOp and as a NumpyOp.

    Example:
        >>> fs.Network([fs.LambdaOp(np.add, ("a", "b"), "c")]).transform({"a": 1, "b": 2}, "infer")["c"]
        np.int64(3)
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Names = None,
        outputs: Names = None,
        mode: Filter = None,
        ds_id: Filter = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not callable(fn):
            raise TypeError(f"fn must be a function, but got {fn!r}.")
        self.fn, self.in_list = fn, True

    def forward(self, data: Any, state: State) -> Any:
        return self.fn(*data)


class Delete(TensorOp, NumpyOp):
    """Removes keys from the batch.

    Example:
        >>> fs.Network([fs.Delete("a")]).transform({"a": 1, "b": 2}, "infer")
        {'b': 2}
    """

    def __init__(self, keys: Names, mode: Filter = None, ds_id: Filter = None) -> None:
        super().__init__(keys, None, mode, ds_id)


def run_numpy_ops(ops: Iterable[Op], data: dict[str, Any], state: State, prepare: Callable[[Any], Any]) -> None:
    """Apply the ops to `data`. `prepare` gives an op its own copy of a value."""
    for op in ops:
        if isinstance(op, Delete):
            for key in op.inputs:
                data.pop(key, None)
            continue
        for key in op.inputs:
            if key not in data:
                raise op._missing(key, data)
        data.update(op._written(op.forward(op._data([prepare(data[key]) for key in op.inputs]), state)))
