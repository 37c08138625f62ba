"""Callers that keep calling while a server changes, and a build whose every step gives other results."""

import contextlib
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from matchserve_builder.build import build
from matchserve_builder.families import PRESETS
from matchserve_builder.graphs.matching import PaddedPair


@contextlib.contextmanager
def traffic(calls, pause=0.1):
    """Each call's answers, in order, from before the block until after it. Any error fails the test."""
    stop, answers = threading.Event(), {name: [] for name in calls}

    def repeat(name):
        try:
            answers[name].append(calls[name]())
        finally:
            started.wait(120)
        while not stop.wait(pause):
            answers[name].append(calls[name]())
        answers[name].append(calls[name]())

    started = threading.Barrier(len(calls) + 1)
    with ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(repeat, name) for name in calls]
        try:
            started.wait(120)
            yield answers
        finally:
            stop.set()
            for one in running:
                one.result()


def changes(answers):
    return [answer for answer, _ in itertools.groupby(answers)]


def tiny(images):
    return [np.ascontiguousarray(image[40:140, 100:230]) for image in images]


def build_with_every_step_changed(repository, engine="onnxruntime", **options):
    """NAME_pad applies the threshold, NAME_matcher gives the scores, and NAME_unpad the fingerprint.

    On a CPU the precision changes too, and with it the types in the configs.
    """
    keep, sift = PaddedPair.keep_mutual, PRESETS["sift"]
    defaults = dataclasses.replace(sift.defaults, match_threshold=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PaddedPair, "keep_mutual", lambda pair, *best: keep(pair, *best[:2], best[2] * 0.9))
        patch.setitem(PRESETS, "sift", dataclasses.replace(sift, defaults=defaults, needs_fp32=None))
        return build(
            "sift", repository, engine=engine, precision="fp16" if engine == "onnxruntime" else "fp32", **options
        )
