import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fe_slicing as fs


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
    with pytest.raises(fs.SlicingError, match="never"):
        fs.BatchQueue(4, min_after_dequeue=2).dequeue_many(3)
    with pytest.raises(fs.SlicingError, match="at least 5"):
        fs.shuffle_batch(range(9), 3, 4, 2)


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
