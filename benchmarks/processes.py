"""The time and the peak memory of a whole Python process."""

import os
import subprocess
import sys
import time

# A child starts with its parent's peak, so a small process stands between them.
_LAUNCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(*arguments: object, source: object = None) -> tuple[float, float]:
    """Seconds and gigabytes of `python ARGUMENTS`, with the diffoseg in `source`, if any."""
    command = [sys.executable, "-c", _LAUNCH, sys.executable, *map(str, arguments)]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, cwd=source, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, int(done.stdout) / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
