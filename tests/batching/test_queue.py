import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.support import every_backend


def test_first_in_first_out_with_a_reserve():
    queue = fs.BatchQueue(6, min_after_dequeue=2)
    queue.enqueue_many({"x": np.arange(5)})
    assert (queue.size(), queue.fraction_full) == (5, 0.75)
    with pytest.raises(TimeoutError):
        queue.dequeue_many(4, timeout=0.01)
    assert queue.dequeue_many(3)["x"].tolist() == [0, 1, 2]
    assert queue.fraction_full == 0
    queue.close()
    with pytest.raises(fs.QueueClosed):
        queue.dequeue_many(3)
    assert queue.dequeue_up_to(3)["x"].tolist() == [3, 4]
    with pytest.raises(fs.QueueClosed):
        queue.dequeue_up_to(1)


def test_what_can_never_work_is_an_error():
    with pytest.raises(fs.SlicingError, match="must exceed"):
        fs.BatchQueue(3, min_after_dequeue=3)
    with pytest.raises(fs.SlicingError, match="must exceed"):
        fs.shuffle_batch(range(9), 1, 2, 2)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: fs.BatchQueue(10**12), "2,147,483,647"),
        (lambda: fs.BatchQueue(4).dequeue_many(10**12), "2,147,483,647"),
        (lambda: fs.BatchQueue(4).dequeue_up_to(10**30), "2,147,483,647"),
        (lambda: fs.batch(itertools.count(), 10**30), "2,147,483,647"),
        (lambda: fs.shuffle_batch(itertools.count(), 10**12, 8, 2), "2,147,483,647"),
        (lambda: fs.shuffle_batch(itertools.count(), 2, 10**12, 10**11), "2,147,483,647"),
        (lambda: fs.shuffle_batch(range(9), 2, 8, 2, num_threads=10**6), "1,024"),
        (lambda: fs.BatchQueue(4).dequeue_many(1, timeout=1e300), ".* seconds"),
        (lambda: fs.BatchQueue(4).enqueue(1, timeout=float("nan")), ".* seconds"),
    ],
)
def test_absurd_arguments_are_refused_with_their_limit(call, limit):
    with pytest.raises(fs.SlicingError, match=f"the limit is {limit}"):
        call()


def test_a_dequeue_takes_one_element_by_default():
    queue = fs.BatchQueue(4)
    queue.enqueue_many(np.eye(2))
    assert (queue.dequeue_many().tolist(), queue.dequeue_up_to().tolist()) == ([[1, 0]], [[0, 1]])


@pytest.mark.parametrize(("capacity", "reserve"), [(1, 0), (3, 2), (5, 4), (8, 2)])
@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"shuffle": False}, {"num_threads": 3}])
def test_any_capacity_above_the_reserve_gives_full_batches(capacity, reserve, options):
    batches = list(fs.shuffle_batch(range(50), 7, capacity, reserve, allow_smaller_final_batch=True, **options))
    assert list(map(len, batches)) == [7] * 7 + [1]
    assert np.array_equal(np.sort(numbers := np.concatenate(batches)), range(50))
    assert options.get("shuffle", True) or np.array_equal(numbers, range(50))
    assert len(list(fs.shuffle_batch(range(50), 7, capacity, reserve, **options))) == 7


def test_consumers_of_batches_larger_than_the_capacity_lose_nothing():
    queue, sizes = fs.BatchQueue(3, min_after_dequeue=2), (1, 5, 40)

    def consume(size):
        batches = []
        with contextlib.suppress(fs.QueueClosed):
            while True:
                batches.append(queue.dequeue_many(size, timeout=60).tolist())
        return batches

    with ThreadPoolExecutor(3) as pool:
        consumers = [pool.submit(consume, size) for size in sizes]
        queue.enqueue_many(np.arange(2000), timeout=60)
        queue.close()
    found = [consumer.result() for consumer in consumers]
    assert all(len(batch) == size for size, batches in zip(sizes, found, strict=True) for batch in batches)
    assert sorted(n for batches in found for batch in batches for n in batch) == list(range(2000))


def test_a_large_dequeue_that_fails_takes_nothing():
    queue = fs.BatchQueue(2)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(queue.dequeue_many, 9)
        queue.enqueue_many(np.arange(5), timeout=60)
        assert (queue.size(), queue.fraction_full) == (2, 1)
        queue.close()
    assert isinstance(waiting.exception(), fs.QueueClosed)
    assert (queue.size(), queue.dequeue_many(5).tolist()) == (5, [0, 1, 2, 3, 4])


def kept(elements, keep_input, **options):
    batches = fs.shuffle_batch(elements, 1, 4, 0, keep_input=keep_input, shuffle=False, **options)
    return [batch.item() for batch in batches]


@every_backend
def test_keep_input_as_bools(backend):
    yes, no, some = (fs.to_tensor(np.array(flags), backend) for flags in (True, False, [True, False, True]))
    assert kept(range(3), True) == kept(range(3), yes) == kept([np.arange(3)], yes, enqueue_many=True) == [0, 1, 2]
    assert kept(itertools.count(), False) == kept(itertools.count(), no) == []
    for flags in (some, [True, False, True]):
        assert kept(np.arange(6).reshape(2, 3), flags, enqueue_many=True) == [0, 2, 3, 5]
    with pytest.raises(fs.SlicingError, match="has 3 bools, but a batch has 2 rows"):
        kept([np.arange(2)], some, enqueue_many=True)
    with pytest.raises(fs.SlicingError, match="enqueue_many=True"):
        kept(range(3), some)


@pytest.mark.parametrize("keep_input", [1, 0.5, "yes", [1, 0], object()])
def test_keep_input_of_another_type_is_refused(keep_input):
    with pytest.raises(TypeError, match="keep_input"):
        kept(range(3), keep_input)


PAIR = {"y": 1, "x": np.zeros((2, 3))}


@pytest.mark.parametrize(
    ("element", "right", "wrong"),
    [
        (1.5, (), (1,)),
        ("text", [()], (4,)),
        (np.zeros(2), (2,), (3,)),
        (np.zeros(2), [[2]], [(2,), (2,)]),
        ([1, 2], tf.TensorShape([2]), ()),
        (torch.zeros(2, 3), (None, 3), (None, 2)),
        (PAIR, {"x": torch.Size([2, 3]), "y": ()}, {"x": (2, 3)}),
        (PAIR, [(2, 3), ()], [(), (2, 3)]),
        ((PAIR, np.zeros(4)), ({"x": None, "y": ()}, (4,)), (2, 4)),
    ],
)
def test_shapes_are_checked(element, right, wrong):
    assert len(list(fs.shuffle_batch([element] * 4, 2, 4, 1, shapes=right))) == 2
    assert len(list(fs.shuffle_batch(fs.batch([element] * 6, 3), 2, 4, 1, shapes=right, enqueue_many=True))) == 3
    with pytest.raises(fs.SlicingError, match="but shapes has"):
        next(fs.shuffle_batch([element] * 4, 2, 4, 1, shapes=wrong))


def test_a_first_element_of_the_wrong_shape_leaves_no_trace():
    queue = fs.BatchQueue(2, shapes=(2,))
    with pytest.raises(fs.SlicingError, match=r"has shape \(3,\)"):
        queue.enqueue(np.zeros(3))
    queue.enqueue(np.ones(2, int))
    assert queue.dequeue_many().tolist() == [[1, 1]]


@pytest.mark.parametrize("shapes", [2, "2", (2.5,), (-1,), {"x": 2}])
def test_malformed_shapes_are_refused_at_once(shapes):
    with pytest.raises((TypeError, fs.SlicingError), match="shapes"):
        fs.BatchQueue(2, shapes=shapes)


def test_a_bad_element_or_a_full_queue_loses_nothing():
    queue, buffer = fs.BatchQueue(2), np.zeros(2)
    queue.enqueue({"x": buffer})
    buffer += 1
    for bad in ({"x": np.zeros(3)}, {"x": np.zeros(2, int)}, {"y": buffer}):
        with pytest.raises(fs.SlicingError, match="'x'"):
            queue.enqueue(bad)
    with pytest.raises(TimeoutError) as caught:
        queue.enqueue_many({"x": np.ones((3, 2))}, timeout=0.01)
    assert "first 1 elements" in caught.value.__notes__[0]
    assert queue.dequeue_up_to(9)["x"].tolist() == [[0, 0], [1, 1]]


def test_closing_wakes_blocked_calls():
    full, empty = fs.BatchQueue(1), fs.BatchQueue(1)
    full.enqueue(1)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(full.enqueue, 2), pool.submit(empty.dequeue_many, 1)]
        full.close()
        empty.close()
    assert all(isinstance(call.exception(), fs.QueueClosed) for call in calls)


@pytest.mark.parametrize("shuffle", [False, True])
def test_eight_producers_and_four_consumers(shuffle):
    queue = fs.BatchQueue(500, shuffle=shuffle, min_after_dequeue=100)

    def produce(first):
        for number in range(first, 100_000, 8):
            queue.enqueue((number, -number))

    def consume(size):
        batches = []
        with contextlib.suppress(fs.QueueClosed):
            while True:
                batches.append(queue.dequeue_up_to(size))
        return batches

    with ThreadPoolExecutor(12) as pool:
        consumers = [pool.submit(consume, size) for size in (7, 32, 64, 400)]
        list(pool.map(produce, range(8)))
        queue.close()
    numbers, negatives = np.concatenate([batch for consumer in consumers for batch in consumer.result()], axis=1)
    assert np.array_equal(np.sort(numbers), np.arange(100_000))
    assert np.array_equal(numbers, -negatives)


def shuffled(elements, **options):
    return [batch.tolist() for batch in fs.shuffle_batch(elements, 8, 40, 16, **options)]


def test_shuffle_batch():
    first = shuffled(range(500), seed=1)
    assert all(shuffled(range(500), seed=1) == first for _ in range(5))
    assert all(shuffled(range(500), seed=1, num_threads=4) == first for _ in range(5))
    assert first != shuffled(range(500), seed=2)
    assert [len(batch) for batch in first] == [8] * 62
    assert shuffled(range(10), shuffle=False, allow_smaller_final_batch=True) == [list(range(8)), [8, 9]]
    options = {"enqueue_many": True, "keep_input": lambda n: n % 2, "num_threads": 4, "allow_smaller_final_batch": True}
    assert sorted(itertools.chain(*shuffled(np.arange(500).reshape(50, 10), **options))) == list(range(1, 500, 2))


def test_a_producers_exception_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        shuffled((1 / n for n in range(99, -5, -1)), num_threads=3)


def test_abandoning_the_iterator_stops_the_threads():
    def producers():
        return [thread for thread in threading.enumerate() if thread.name == "fe_slicing-producer"]

    batches = fs.shuffle_batch(itertools.count(), 4, 16, 4, num_threads=3)
    next(batches)
    running = producers()
    del batches
    for thread in running:
        thread.join(30)
    assert (len(running), producers()) == (3, [])


def test_without_shuffling_threads_keep_the_order_though_a_later_element_is_judged_first():
    judged = [threading.Event() for _ in range(12)]

    def keep(n):
        is_concurrent = n % 2 or judged[n + 1].wait(30)
        judged[n].set()
        return is_concurrent and n != 5

    batches = fs.shuffle_batch(range(12), 11, 20, 0, keep_input=keep, num_threads=3, shuffle=False)
    assert [batch.tolist() for batch in batches] == [[0, 1, 2, 3, 4, *range(6, 12)]]
