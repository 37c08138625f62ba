"""A failure of a real step's own. Starving it of memory will not do, since Triton's stub may then abort first."""

MATCH_THRESHOLD = 0.0625
MODEL = f"""from matchserve_server.steps.direct import DirectStep
from matchserve_server.triton_model import TritonPythonModel


def failing(step, request, prepare=DirectStep.prepare):
    if float(request.parameters.get("match_threshold", 0)) == {MATCH_THRESHOLD}:
        open(__file__ + ".missing")
    return prepare(step, request)


DirectStep.prepare = failing
"""


def with_a_fault(repository):
    """`sift~direct` then fails on a request with `MATCH_THRESHOLD`, and its error holds a path of the server's."""
    script = repository / "sift~direct/1/model.py"
    # It may be a link to a build that other tests share.
    script.unlink()
    script.write_text(MODEL)
    return repository
