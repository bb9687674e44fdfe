"""A worker's side of the pipe. It imports neither engine."""

import json
import logging
import sys
import warnings


def serve(answer):
    """Reply to each JSON line on stdin with `answer(engine, **job)`, and print nothing else."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(answer(sys.argv[1], **json.loads(line))), file=results, flush=True)
