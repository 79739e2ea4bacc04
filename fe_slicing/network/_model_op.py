"""ModelOp."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _keras_layers as keras_layers
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import never_rewritten, trainer_of
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.layers._layerwise import NO_GRADIENTS, Layerwise
from fe_slicing.network._intermediates import paths_of, with_intermediates
from fe_slicing.network._ops import Names, State, TensorOp


class ModelOp(TensorOp):
    """Calls a model. A torch module or Keras model is in training mode only when the Network's mode is "train".

    Args:
        model: What `build` returned, or any callable. In evaluation it may be `layerwise(model)`.
        inputs: The keys to pass. Floats are cast to the model's float dtype.
        outputs: A key for each output. The entries of a dict output are matched by name.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        trainable: If False, this call runs in inference mode, and gives the weights no gradient.
        gradients: If False, no gradient flows through this call at all.
        intermediate_layers: A layer, or a list of layers, whose outputs follow the model's in `outputs`. Give each as
            a name, an index or the layer itself. For torch, names and indices are those of `model.named_modules()`.
            For Keras, give a layer's `name`, or its index in `model.layers`. Each layer must run once in a call.

    Example:
        >>> fs.Network([fs.ModelOp(np.square, "x", "y")]).transform({"x": np.arange(3)}, "infer")["y"]
        array([0, 1, 4])

        The output of a model's first layer, beside its prediction:

        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> op = fs.ModelOp(model, "x", ("y", "features"), intermediate_layers="0")
        >>> fs.Network([op]).transform({"x": np.ones((3, 2))}, "infer")["features"].shape
        torch.Size([3, 8])
    """

    layer_paths: tuple[str, ...] = ()  # Where each of the intermediate layers is in the model.

    def __init__(
        self,
        model: Any,
        inputs: Names = None,
        outputs: Names = None,
        mode: Filter = None,
        ds_id: Filter = None,
        trainable: bool = True,
        gradients: bool = True,
        intermediate_layers: Any = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not callable(model):
            raise TypeError(f"model must be what build returned, or a callable, but got {model!r}.")
        self.model, self.trainable, self.gradients = model, bool(trainable), bool(gradients)
        self.layer_paths = paths_of(model, intermediate_layers)
        if self.layer_paths and len(self.outputs) <= len(self.layer_paths):
            raise SlicingError(
                f"outputs needs a key for each output of the model, and then one for each of the "
                f"{len(self.layer_paths)} intermediate_layers, but it is {self.outputs}. Add the missing keys."
            )

    @never_rewritten
    def forward(self, data: Any, state: State) -> Any:
        callers = state.get("callers", {})  # Shared by all the pieces of a batch.
        if self not in callers:
            callers[self] = self._caller(state["mode"], state.get("graphs"))
        result = callers[self](list(data) if self.in_list else [data])
        return [*self._model_outputs(result[0]), *result[1:]] if self.layer_paths else result

    def _model_outputs(self, output: Any) -> list[Any]:
        """A value for each of the output keys that come before those of the intermediate layers."""
        keys = self.outputs[: -len(self.layer_paths)]
        if isinstance(output, Mapping) and set(output) == set(keys):
            return [output[key] for key in keys]
        values = list(output) if isinstance(output, list | tuple) else [output]
        if len(values) != len(keys):
            came = f"the keys {list(output)}" if isinstance(output, Mapping) else f"{len(values)} value(s)"
            raise SlicingError(
                f"ModelOp has the outputs {keys} before those of its intermediate_layers, but the model gave {came}. "
                "Name one output for each value, and then one for each layer."
            )
        return values

    def _caller(self, mode: str, graphs: dict[Any, Any] | None) -> Callable[[list[Any]], Any]:
        """A function that calls the model on a list of inputs. With `graphs`, it is compiled and cached there."""
        model, trainer = self.model, trainer_of(self.model)
        if isinstance(model, Layerwise):
            if mode == "train" and self.gradients:
                raise SlicingError(NO_GRADIENTS)
            return partial(_evaluate, model)
        if trainer is None and self.gradients:
            return lambda inputs: model(*inputs)
        if trainer is None:
            return lambda inputs: nest.map_leaves(_without_gradient, model(*inputs))
        place = Place.for_model(model)
        training = mode == "train" and self.trainable
        call = trainer.caller(model, training=training, frozen=not self.trainable, gradients=self.gradients)
        if self.layer_paths:
            call = with_intermediates(call, model, self.layer_paths, self.gradients)
        if graphs is not None:
            name = (self, training, self.trainable, self.gradients)
            call = graphs[name] = graphs.get(name) or trainer.compile_call(model, call)
        put = keras_layers.keeping_attached(place.put) if keras_layers.owns(model) else place.put
        return lambda inputs: call([nest.map_leaves(put, value) for value in inputs])


def _evaluate(model: Layerwise, inputs: list[Any]) -> Any:
    """Call a layerwise model in inference mode. Another op may have left the network that it wraps in training mode."""
    with differentiable(False), contextlib.ExitStack() as stack:
        if (trainer := trainer_of(model.model)) is not None:
            stack.enter_context(trainer.keeping_mode(model.model))
            trainer.start_inference(model.model)
        return model(*inputs)


def _without_gradient(x: Any) -> Any:
    backend = registry.find(x)
    return x if backend is None else backend.stop_gradient(x)
