"""Users' own containers, as arguments and as outputs."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pandas
import pytest
import torch
from torch.utils import _pytree

import fe_slicing as fs
from tests.support import close, identity, noise, same

X, CHUNKS = noise(5, 3), fs.ConcatSlicer(2)


@dataclasses.dataclass
class Scaled:
    x: np.ndarray

    def __post_init__(self):
        self.x = self.x / 255


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    raw: dataclasses.InitVar[np.ndarray]
    x: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self, raw):
        object.__setattr__(self, "x", raw / 255)


@dataclasses.dataclass
class InPlace:
    x: np.ndarray

    def __post_init__(self):
        self.x /= 255
        self.unit = "share"


class Named(collections.namedtuple("Named", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x / 255)


class Dictionary(dict):
    def __init__(self, x):
        super().__init__(x=x / 255)
        self.__dict__ = self


class Wrapped(collections.UserDict):
    def __init__(self, x):
        super().__init__(x=x / 255)

    x = property(lambda self: self["x"])


class Listed(list):
    def __init__(self, x):
        super().__init__([x / 255])

    x = property(lambda self: self[0])


class Node:
    def __init__(self, x, unit="share"):
        self.x, self.unit = x / 255, unit

    @classmethod
    def holding(cls, x, unit):
        vars(made := object.__new__(cls)).update(x=x, unit=unit)
        return made


class JaxNode(Node):
    pass


class TorchNode(Node):
    pass


@dataclasses.dataclass
class WithSetting(Scaled):
    unit: str = "share"


jax.tree_util.register_pytree_node(JaxNode, lambda n: ([n.x], n.unit), lambda unit, xs: JaxNode.holding(*xs, unit))
_pytree.register_pytree_node(TorchNode, lambda n: ([n.x], n.unit), lambda xs, unit: TorchNode.holding(*xs, unit))
jax.tree_util.register_dataclass(WithSetting, ["x"], ["unit"])


@pytest.mark.parametrize(
    "kind", [Scaled, Frozen, InPlace, Named, Dictionary, Wrapped, Listed, JaxNode, TorchNode, WithSetting]
)
def test_a_constructor_does_not_act_twice(kind):
    given = kind(X.copy())
    close(fs.sliced(lambda x, extra: x + extra.x.sum(0), fs.ConcatSlicer(2, slice=0))(X, given), X + X.sum(0) / 255)
    close(fs.sliced(lambda batch: batch.x, CHUNKS)(given), X / 255)
    made = fs.sliced(kind, CHUNKS)(X)
    assert (type(made), getattr(made, "unit", None)) == (kind, getattr(given, "unit", None))
    for container in (made, given, fs.to_tensor(given, "torch"), next(fs.batch(fs.unbatch([given]), 5))):
        close(container.x, X / 255)
    assert fs.spec_of(made) == fs.spec_of(given)


@dataclasses.dataclass
class Counted:
    x: np.ndarray

    def __post_init__(self):
        self.rows = len(self.x)


def test_what_a_constructor_derives_follows_the_piece_and_the_rest_is_kept():
    given, seen = Counted(X), []
    given.source = "scanner"
    result = fs.sliced(lambda batch: seen.append((batch.rows, batch.source)) or batch, CHUNKS)(given)
    assert seen == [(2, "scanner"), (2, "scanner"), (1, "scanner")]
    assert result.rows == 5


@pytest.mark.parametrize("look_up", [dict.__getitem__, dict.get])
def test_a_dict_with_attribute_access(look_up):
    config = type("Config", (dict,), {"__getattr__": look_up})(gain=2, x=X)
    same(fs.sliced(lambda x, config: x * config.gain, CHUNKS)(X, config=config), 2 * X)
    same(fs.sliced(identity, CHUNKS)(type(config)(x=X)).x, X)


def test_an_argument_of_the_constructor_is_kept_and_an_array_made_from_one_is_refused():
    class Heads(list):
        def __init__(self, items=(), names=None):
            super().__init__(items)
            self.names = names

    @dataclasses.dataclass
    class Masked:
        x: np.ndarray
        level: dataclasses.InitVar[float] = 0.0

        def __post_init__(self, level):
            self.mask = self.x > level

    assert fs.sliced(lambda x: Heads([x], ["only"]), CHUNKS)(X).names == ["only"]
    with pytest.raises(fs.SlicingError, match=r"\['mask'\] belong to the arrays"):
        fs.sliced(lambda batch: batch.x, CHUNKS)(Masked(X, 9.0))


def test_a_cache_is_not_carried_over_to_a_piece():
    @dataclasses.dataclass
    class Caching:
        x: np.ndarray

        def __post_init__(self):
            self.known = {}

        @functools.cached_property
        def doubled(self):
            return 2 * self.x

        def tripled(self):
            return self.known.setdefault(3, 3 * self.x)

    def model(batch):
        return batch.doubled + batch.tripled()

    whole = model(given := Caching(X))
    same(fs.sliced(model, CHUNKS)(given), whole)


@dataclasses.dataclass
class Plain:
    x: np.ndarray


class Unset(Plain):
    def __init__(self, x):
        self.x, self.gain = x, None


class Guarded(Plain):
    gain = property(lambda self: self._gain, lambda self, value: setattr(self, "_gain", value))


@pytest.mark.parametrize("kind", [Plain, Unset, Guarded, Scaled])
def test_a_setting_made_after_the_constructor_reaches_every_piece(kind):
    given = kind(X)
    given.gain = 3.0
    same(fs.sliced(lambda batch: batch.x * batch.gain, CHUNKS)(given), 3 * given.x)


def test_a_number_that_is_computed_on_demand_is_computed_for_each_piece():
    class Totalled(Plain):
        def __init__(self, x):
            self.x, self.total = x, None

        def summed(self):
            if self.total is None:
                self.total = float(self.x.sum())
            return self.total

    whole = (given := Totalled(X)).summed()
    assert fs.sliced(Totalled.summed, [CHUNKS, fs.SumUnslicer()])(given) == pytest.approx(whole)


@pytest.mark.parametrize("kind", [Plain, Unset])
@pytest.mark.parametrize("value", [len(X), noise(5, 1)])
def test_an_attribute_set_later_for_the_whole_length_is_refused(kind, value):
    given = kind(X)
    given.gain = value
    with pytest.raises(fs.SlicingError, match="'gain'"):
        fs.sliced(lambda batch: batch.x * batch.gain, CHUNKS)(given)


def test_a_length_is_derived_again_by_a_constructor_that_also_scales():
    class Both(Counted):
        def __post_init__(self):
            self.x, self.rows = self.x / 255, len(self.x)
            self.weights = np.ones(4)

    given, seen = Both(X), []
    given.gain = 0.5
    result = fs.sliced(lambda batch: seen.append((batch.rows, batch.gain)) or batch, CHUNKS)(given)
    assert (seen, result.rows) == ([(2, 0.5), (2, 0.5), (1, 0.5)], 5)
    close(result.x, X / 255)
    assert fs.spec_of(result) == fs.spec_of(given)


class WithMean(Counted):
    def __post_init__(self):
        self.x = self.x / 255
        self.mean = float(self.x.mean())


class InPlaceWithShape(Counted):
    def __post_init__(self):
        self.x /= 255
        self.size = self.x.shape


class WithNames(dict):
    def __init__(self, x, prefix):
        super().__init__(x=x)
        self.names = [f"{prefix}{row}" for row in range(len(x))]


@pytest.mark.parametrize(
    ("make", "name"), [(WithMean, "mean"), (InPlaceWithShape, "size"), (lambda x: WithNames(x, "row"), "names")]
)
def test_an_attribute_that_would_go_stale_is_refused(make, name):
    with pytest.raises(fs.SlicingError, match=rf"is cut or merged, but its attributes \['{name}'\]"):
        fs.sliced(lambda batch: 0 * X[:1], CHUNKS)(make(X.copy()))
    with pytest.raises(fs.SlicingError, match=name):
        fs.sliced(make, CHUNKS)(X)


def test_settings_are_kept_where_the_constructor_cannot_be_run():
    class Configured(dict):
        def __init__(self, x, classes):
            super().__init__(x=x)
            self.classes, self.version, self.weights = classes, 7, np.ones(4)

    result = fs.sliced(identity, CHUNKS)(Configured(X, 5))
    assert (result.classes, result.version, result.weights.shape) == (5, 7, (4,))
    same(result["x"], X)


def test_the_libraries_own_containers():
    x = torch.from_numpy(X)
    result = fs.sliced(lambda piece: piece.max(1), CHUNKS)(x)
    same(result.indices, x.max(1).indices)
    result = fs.sliced(identity, CHUNKS)(collections.defaultdict(list, x=X))
    assert result["absent"] == []
    log = collections.deque([X])
    fs.sliced(lambda x, log: log.append(x) or x, fs.ConcatSlicer(2, slice=0))(X, log)
    assert len(log) == 4


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_a_nest_that_is_too_deep_gets_a_clear_error(wrap):
    deep = X
    for _ in range(2000):
        deep = wrap(deep)
    for use in (fs.sliced(identity, CHUNKS), fs.spec_of, fs.to_number, lambda nest: next(fs.batch([nest], 1))):
        with pytest.raises(fs.SlicingError, match="too deep"):
            use(deep)


@pytest.mark.parametrize("slicer", [CHUNKS, fs.AxisSlicer(0), fs.SlidingSlicer((3,), 2, "mirror"), fs.FlipSlicer(0)])
def test_a_pandas_series_is_cut_by_position(slicer):
    series = pandas.Series(X[:, 0], index=[4, 3, 9, 0, 1])
    close(fs.sliced(np.negative, slicer)(series), -X[:, 0])
    if not isinstance(slicer, fs.FlipSlicer):
        close(fs.sliced(np.negative, slicer).store(np.empty(5), series), -X[:, 0])


def test_a_data_frame_gets_a_clear_error():
    with pytest.raises(TypeError, match=r"DataFrame.*to_numpy"):
        fs.sliced(identity, fs.ConcatSlicer(2, slice=0))(pandas.DataFrame(X))


def test_a_slicers_class_is_told_from_a_slicer():
    for use in (
        lambda: fs.sliced(identity, [CHUNKS, fs.MeanUnslicer]),
        lambda: fs.forward_slicers([fs.AxisSlicer], {}),
    ):
        with pytest.raises(TypeError, match="got the class .* Call it"):
            use()
