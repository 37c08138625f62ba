"""The process in which `matchserve.load` builds a preset. It reports on standard output, in lines of JSON."""

import json
import signal
from pathlib import Path

from matchserve_runtime.errors import Failure, remedies_for


def main(order: str) -> None:
    """`order` is JSON: the arguments of `build`, and the `mark` that starts each line."""
    # Ctrl-C in a terminal reaches this process too, and only its parent need say so.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = json.loads(order)
    mark, repository, weights = options.pop("mark"), Path(options.pop("repository")), options.pop("weights")

    def tell(kind: str, text: str) -> None:
        print(f"\n{mark}{json.dumps([kind, text])}", flush=True)

    try:
        from matchserve_builder.build import build

        options |= {"weights": weights and Path(weights), "report": lambda line: tell("progress", line)}
        with remedies_for(repository):
            build(repository=repository, lazy_shapes=True, **options)
    except Failure as error:
        tell(error.code, str(error))
    except ModuleNotFoundError as error:
        tell(Failure.code, f"building needs {error.name}, which is not installed; install matchserve's local extra")
    except OSError as error:
        tell(Failure.code, f"{error}; check the path, its permissions and the free space")
