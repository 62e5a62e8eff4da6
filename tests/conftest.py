import gc
import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the shard cache out of the user's home, in subprocesses too."""
    os.environ["TOKENLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    """Or each full collection of garbage walks the millions of objects that the imports made."""
    gc.collect()
    gc.freeze()
