import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def server():
    """Calls a function of `stage` in a process that has no threads, and so can fork."""
    from faults import stage

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stage.start) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
