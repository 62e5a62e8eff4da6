import gc
import os
import shutil
import signal
from functools import partial

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ["OMP_NUM_THREADS"] = "1"  # On busy cores, the threads of a tiny model mostly wait for each other.
# Read when gcsfs is imported. Without them it asks Google for credentials and for a bucket's type.
os.environ["NO_GCE_CHECK"], os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "true", "false"
os.environ["no_proxy"] = f"127.0.0.1,{os.getenv('no_proxy') or os.getenv('NO_PROXY', '')}".rstrip(",")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore Ctrl-C.
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the shard cache out of the user's home, in subprocesses too."""
    os.environ["TOKENLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def maker(tmp_path_factory):
    """Makes the loaders of the pinned cases, each given by its name or as it is."""
    from released.cases import CASES, new_encoders
    from released.data import write_all

    folder, encoders = write_all(tmp_path_factory.mktemp("released")), new_encoders()

    def make(case, **options):
        return partial((CASES[case] if isinstance(case, str) else case).loader, folder, encoders, **options)

    yield make
    shutil.rmtree(folder)


def pytest_collection_finish():
    """Or each full collection of garbage walks the millions of objects that the imports made."""
    gc.collect()
    gc.freeze()
