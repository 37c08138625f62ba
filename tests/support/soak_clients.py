"""The soak's clients, and how they judge an answer. Each process of clients imports this, so it stays light."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support.plain import inputs_of

# In fp16 a batch's size can change the rounding, and so a few keypoints and matches. Another request's answer
# differs in most.
FEW, SHARE_OF_ONE = 2, 0.1
DESCRIPTOR_TOLERANCE, CONFIDENCE_TOLERANCE = 0.05, 0.2
EXACT = ("image_size", "view_", "computed_by", "fingerprint", "cached_keys")
REQUEST_SECONDS = 120


@dataclass
class Case:
    kind: str
    model: str
    tensors: dict
    parameters: dict = field(default_factory=dict)
    # A pattern for the error of a bad request.
    cause: str | None = None
    is_large: bool = False
    # What to send if the features that `tensors` names have left the cache.
    in_full: dict | None = None
    # The outputs, or the text of the error, that the request got on an idle server.
    alone: dict | str | None = None


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    least_agreement: float = 1.0

    def add(self, other):
        self.counts.update(other.counts)
        self.faults.update(other.faults)
        self.least_agreement = min(self.least_agreement, other.least_agreement)


def connect(url):
    options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "max_receive_message_length": -1}
    return triton.InferenceServerClient(url, channel_args=[(f"grpc.{name}", x) for name, x in options.items()])


def send(client, case, tensors):
    try:
        result = client.infer(
            case.model, inputs_of(tensors), parameters=case.parameters, client_timeout=REQUEST_SECONDS
        )
    except InferenceServerException as error:
        return str(error)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def findings(answer):
    """The values that go with each keypoint or match, by its position, and how far they may stray."""
    if "descriptors" in answer:
        values = np.c_[answer["scores"][0], answer["descriptors"][0].T]
        return dict(zip(map(tuple, answer["keypoints"][0].tolist()), values, strict=True)), DESCRIPTOR_TOLERANCE
    found = {}
    for side, other in (0, 1), (1, 0):
        matches, confidence = answer[f"matches{side}"], answer[f"matching_scores{side}"]
        for row, index in np.argwhere(matches >= 0).tolist():
            ends = index, int(matches[row, index])
            if "keypoints0" in answer:
                ends = *answer[f"keypoints{side}"][row, ends[0]], *answer[f"keypoints{other}"][row, ends[1]]
            found[(side, row, *ends)] = confidence[row, index]
    return found, CONFIDENCE_TOLERANCE


def compare(answer, alone):
    """Whether two answers are the same but for rounding, how many findings they share, and out of how many."""
    (found, tolerance), (expected, _) = findings(answer), findings(alone)
    common = list(found.keys() & expected.keys())
    errors = np.abs(np.subtract([found[key] for key in common], [expected[key] for key in common]))
    shared = int((errors.reshape(len(common), -1) <= tolerance).all(axis=1).sum()) if common else 0
    total = max(len(found), len(expected))
    fixed = [name for name in alone if name.startswith(EXACT)]
    # Only a detector may find another number of keypoints.
    sized = [] if {"keypoints", "keypoints0"} & alone.keys() else list(alone)
    agrees = (
        all(np.array_equal(answer[name], alone[name]) for name in fixed)
        and all(answer[name].shape == alone[name].shape for name in sized)
        # A match is found from both sides.
        and total - shared <= FEW * (1 if "descriptors" in alone else 2) + SHARE_OF_ONE * total
    )
    return agrees, shared, total


def judge(case, answer, tally):
    tally.counts[case.kind] += 1
    if isinstance(answer, str) or isinstance(case.alone, str):
        if isinstance(answer, str) and isinstance(case.alone, str) and answer == case.alone and case.cause:
            tally.counts["own error"] += 1
        else:
            got = answer[:200] if isinstance(answer, str) else "an answer"
            tally.faults[f"{case.kind} ({case.cause or case.parameters}) got {got}"] += 1
    elif answer.keys() != case.alone.keys():
        tally.faults[f"{case.kind} got the outputs {sorted(answer)}"] += 1
    elif all(np.array_equal(answer[name], array) for name, array in case.alone.items()):
        tally.counts["identical"] += 1
        tally.counts["agreement"] += 1
    else:
        agrees, shared, total = compare(answer, case.alone)
        tally.counts["close"] += agrees
        tally.counts["agreement"] += (agreement := shared / total if total else 1)
        tally.least_agreement = min(tally.least_agreement, agreement)
        if not agrees:
            tally.faults[f"{case.kind} ({case.parameters}) got another answer: {shared} of {total} agree"] += 1


_cases, _clients = [], []


def start(url, cases, count):
    _cases[:] = cases
    _clients[:] = [connect(url) for _ in range(count)]


def work_through(indices, deadline):
    """This process's clients each take the next case as soon as they have an answer."""
    remaining = iter(indices)

    def work(client):
        tally = Tally()
        for index in remaining:
            if time.time() > deadline:
                break
            case = _cases[index]
            answer = send(client, case, case.tensors)
            if case.in_full and isinstance(answer, str) and "NOT_FOUND" in answer:
                tally.counts["sent again"] += 1
                answer = send(client, case, case.in_full)
            judge(case, answer, tally)
        return tally

    with ThreadPoolExecutor(len(_clients)) as threads:
        return list(threads.map(work, _clients))
