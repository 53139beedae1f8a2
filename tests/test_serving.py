"""One loaded model under threads, forks and many shapes."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import python
from models import tokens

import graphopt

PRELUDE = """
        import os, sys, threading, numpy, graphopt
        def call(model, batch, length):
            return model(numpy.full((batch, length), 7), numpy.ones((batch, length), int)).logits
"""


def test_results_do_not_depend_on_the_thread_count(saved):
    for batch in (tokens([200, 31, 77] * 5), tokens([40])):
        results = [graphopt.load(saved, threads)(**batch).logits for threads in (1, 2, 3, 8)]
        assert all(torch.equal(result, results[0]) for result in results)


def test_many_threads_share_one_model(saved):
    model = graphopt.load(saved, threads=2)
    batches = [tokens([3 + 7 * n, 90, 1 + n] * (1 + n % 3), seed=n) for n in range(24)]
    wanted = [model(**batch).logits for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda batch: model(**batch).logits, batches * 20))
    assert all(map(torch.equal, found, wanted * 20))


def test_helpers_number_as_asked_and_end_with_the_model(saved, batch):
    before = set(threading.enumerate())
    model = graphopt.load(saved, threads=4)
    model(**batch)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    del model
    gc.collect()
    for helper in helpers:
        helper.join(30)
        assert not helper.is_alive()


def test_cpu_affinity_is_respected(saved):
    code = """
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        usual, forced = graphopt.load(sys.argv[1]), graphopt.load(sys.argv[1], threads=3)
        call(forced, 8, 100)
        masks = {frozenset(os.sched_getaffinity(thread.native_id)) for thread in threading.enumerate()}
        print(usual.threads, threading.active_count(), [len(mask) for mask in masks])
    """
    assert python(PRELUDE + code, saved) == "1 3 [1]"


def test_a_model_works_in_a_forked_child(saved):
    code = """
        model = graphopt.load(sys.argv[1], threads=2)
        wanted = call(model, 8, 100)
        if (child := os.fork()) == 0:
            os._exit(int(not (call(model, 8, 100) == wanted).all() or threading.active_count() != 2))
        print(os.waitpid(child, 0)[1], (call(model, 8, 100) == wanted).all())
    """
    assert python(PRELUDE + code, saved) == "0 True"


def test_memory_stays_level_over_thousands_of_shapes(saved):
    code = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        model = graphopt.load(sys.argv[1])
        call(model, 20, 150)
        before = resident()
        for length in range(1, 151):
            for batch in range(1, 21):
                call(model, batch, length)
        print(resident() - before)
    """
    assert int(python(PRELUDE + code, saved)) < 5e6
