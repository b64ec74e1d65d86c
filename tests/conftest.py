import os
from pathlib import Path

import pytest

# Here alone: each module that imported one would start a server of its own.
from testbed.servers import postgres_url, s3_location  # noqa: F401

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import it before trtfleet.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("COLUMNS", None)  # readline sets it, and tables would be narrowed to fit.
# With more test processes than cores, a thread that spins while it waits only holds up others.
os.environ["OMP_WAIT_POLICY"] = "passive"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    os.environ["TRTFLEET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def test_data():
    """Public photos, sentences, models and tables, which the repository does not hold."""
    if not os.environ.get("TRTFLEET_TEST_DATA"):
        pytest.skip("TRTFLEET_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["TRTFLEET_TEST_DATA"]).absolute()
