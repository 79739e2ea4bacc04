"""`carry`: models with state."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fe_slicing as fs
from tests.streams.chunking import chunks_of, joined
from tests.support import Halves, close, every_backend, in_numpy, noise, same

CHUNKS = fs.ConcatSlicer(7, axis=-1)


def running_sum(x, total):
    sums = np.cumsum(x, -1) + total
    return sums, sums[..., -1:]


def summing(slicer=CHUNKS, **options):
    return fs.sliced(running_sum, slicer, carry=0, **options)


@every_backend
def test_the_state_goes_from_piece_to_piece_and_each_call_starts_anew(backend):
    x = noise(2, 40)
    function = fs.sliced(
        in_numpy(running_sum, backend), CHUNKS, carry=fs.to_tensor(np.ones((2, 1), "float32"), backend)
    )
    for _ in range(2):
        close(function(fs.to_tensor(x, backend)), x.cumsum(-1) + 1)
        close(joined(function.stream(fs.to_tensor(own, backend) for own in chunks_of(x, 0))), x.cumsum(-1) + 1)
    assert function.verify(fs.to_tensor(x, backend)) < 1e-5


@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((6,), pad_mode="partial"),
        fs.SlidingSlicer((6,), pad_mode="constant"),
        fs.SlidingSlicer((8,)),
        fs.NestedSlicer(fs.ConcatSlicer(9), fs.ConcatSlicer(4)),
        Halves(),
    ],
    ids=repr,
)
def test_any_slicer_whose_pieces_follow_one_another_will_do(slicer):
    same(summing(slicer)(np.arange(40)), np.arange(40).cumsum())


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_a_recurrent_network_equals_its_whole_call(kind):
    model, x = kind(3, 5, 2, batch_first=True).eval(), noise(2, 50, 3)
    first = torch.zeros(2, 2, 5) if kind is torch.nn.GRU else (np.zeros((2, 2, 5)),) * 2
    function, expected = fs.sliced(model, fs.ConcatSlicer(8, axis=1), carry=first), model(torch.from_numpy(x))[0]
    close(function(x), expected)
    close(joined(function.stream(chunks_of(x, 0, axis=1), axis=1), 1), expected)


@pytest.mark.parametrize("option", ["gradients", "recompute"])
def test_gradients_flow_back_through_the_state(option):
    model, x, first = torch.nn.GRU(3, 5), torch.rand(30, 2, 3), torch.rand(1, 2, 5, requires_grad=True)
    outputs = fs.sliced(model, fs.ConcatSlicer(8), carry=first, **{option: True})(x), model(x, first)[0]
    for pair in zip(
        *(torch.autograd.grad(own[-1].sum(), [first, *model.parameters()]) for own in outputs), strict=True
    ):
        close(*pair)


def test_a_language_model_with_its_cache_equals_its_whole_call():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids, cache = (
        transformers.GPT2LMHeadModel(config).eval(),
        torch.randint(50, (2, 45)),
        transformers.DynamicCache(),
    )

    def step(ids, cache):
        output = model(ids, cache=cache, use_cache=True)
        return output.logits, output.cache

    function = fs.sliced(step, fs.ConcatSlicer(8, axis=1), carry=cache)
    close(function(ids), model(ids).logits)
    close(joined(function.stream(ids.split(5, 1)), 1), model(ids).logits)
    assert cache.get_seq_length() == 0


def test_a_model_may_change_its_state_in_place_and_take_other_arguments():
    def model(x, gain, state, at):
        state["total"] += gain * x.sum()
        state["log"].append(int(at[0, 0]))
        return {"total": state["total"], "starts": np.array(sum(state["log"]))}, state

    first = {"total": np.zeros(()), "log": []}
    function = fs.sliced(model, [fs.ConcatSlicer(2), fs.StackUnslicer()], carry=first, origin="at")
    result = function(np.ones(5), 10)
    assert (result["total"].tolist(), result["starts"].tolist()) == ([20, 40, 50], [0, 2, 6])
    assert first == {"total": 0, "log": []}


def test_an_outer_slicer_starts_each_row_from_the_first_state():
    x = noise(3, 40)
    close(fs.sliced(pickle.loads(pickle.dumps(summing())), fs.AxisSlicer(0))(x), x.cumsum(-1))


def test_a_piece_that_runs_only_to_show_the_shapes_leaves_the_state_alone():
    def counting(x, count):
        return x * 0 + count, count + 1

    slicer = fs.SlidingSlicer((2,), pad_mode="partial", skip=lambda piece: not piece.any())
    x = np.array([0, 0, 0, 0, 1, 1, 0, 0, 1])
    same(joined(fs.sliced(counting, slicer, carry=5).stream(np.split(x, 9))), np.array([0, 0, 0, 0, 5, 5, 0, 0, 6]))


def test_memory_store_and_lazy_carry_the_state_from_block_to_block(tmp_path):
    x, slicer = noise(2, 50_000, dtype="int64"), fs.ConcatSlicer(500, axis=1)
    same(summing(slicer, memory="200kB")(x), x.cumsum(-1))
    same(np.asarray(summing(slicer).store(tmp_path / "sums.npy", x, memory="200kB", resume=True)), x.cumsum(-1))
    lazy = summing(slicer, memory="200kB").lazy(x)
    same(joined(lazy[:, start : start + 700] for start in range(0, 50_000, 700)), x.cumsum(-1))
    with pytest.raises(fs.SlicingError, match="With carry.*read out of order"):
        summing(slicer).lazy(x)[:, 40_000:]


@pytest.mark.parametrize("job", [None, "sums"])
def test_a_resume_is_refused(tmp_path, job):
    def failing(x, total):
        return running_sum(x, total) if x[0] < limit else 1 / 0

    x, limit, path = np.arange(50_000), 40_000, tmp_path / "sums.npy"
    function = fs.sliced(failing, fs.ConcatSlicer(500), carry=0)
    with pytest.raises(ZeroDivisionError):
        function.store(path, x, job=job)
    limit = np.inf
    with pytest.raises(fs.SlicingError, match="With carry.*Start again with overwrite=True"):
        function.store(path, x, resume=True, job=job)
    same(np.asarray(function.store(path, x, overwrite=True)), x.cumsum())


@pytest.mark.parametrize(
    ("slicer", "message"),
    [
        (fs.SlidingSlicer((-1, 8), overlap=0.5), "pieces that overlap"),
        (fs.SlidingSlicer((-1, 7)), "pad_mode='partial'"),
        (fs.HaloSlicer((-1, 8), 1), "pieces that overlap"),
        (fs.HaloSlicer((-1, 7), 0), "pieces that overlap"),
        (fs.NestedSlicer(CHUNKS, fs.FlipSlicer([1])), "pieces that overlap"),
        (fs.ChainSlicer(CHUNKS, CHUNKS), "overlap|goes back"),
        (fs.SlidingSlicer((1, 8)), r"cuts the axes \[0, 1\]"),
        (fs.NestedSlicer(fs.AxisSlicer(0), CHUNKS), r"cuts the axes \[0, 1\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pieces_that_repeat_or_leave_their_order_are_refused(slicer, message):
    with pytest.raises(fs.SlicingError, match=message):
        summing(slicer)(noise(2, 40))


def test_a_stream_is_refused_at_its_start_if_its_last_window_could_overlap():
    with pytest.raises(fs.SlicingError, match="pad_mode='partial'"):
        next(summing(fs.SlidingSlicer((8,))).stream([noise(8)] * 5))


@pytest.mark.parametrize(
    "options",
    [{"slices_per_call": 2}, {"slices_per_call": "auto"}, {"workers": 2}, {"device": ["cpu", "cpu"]}],
    ids=str,
)
def test_pieces_cannot_run_together(options):
    with pytest.raises(fs.SlicingError, match="each piece needs the state"):
        summing(**options)


@pytest.mark.parametrize("model", [lambda x, state: x, lambda x, state: (x, x, state)])
def test_the_model_must_return_a_pair(model):
    with pytest.raises(fs.SlicingError, match=r"a pair \(output, state\)"):
        fs.sliced(model, CHUNKS, carry=0)(noise(2, 40))


@pytest.mark.models
def test_the_manuals_language_model_equals_its_whole_call():
    [code] = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/streams.md").read_text(), re.DOTALL)
    exec(code, names := {})
    ids, model = names["ids"], names["model"]
    assert ids.shape[1] > 4 * 64
    same(names["logits"].argmax(-1), model(ids).logits.argmax(-1))
    model.double()  # In float32, rounding alone moves logits of about 100 by 3e-4.
    function = fs.sliced(names["step"], fs.ConcatSlicer(64, axis=1), carry=transformers.DynamicCache())
    close(function(ids), model(ids).logits, 1e-9)


def test_a_bidirectional_network_is_refused():
    with pytest.raises(fs.SlicingError, match="this GRU is bidirectional"):
        fs.sliced(torch.nn.GRU(3, 5, bidirectional=True), CHUNKS, carry=torch.zeros(2, 1, 5))
