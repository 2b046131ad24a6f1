import sys

import onnxruntime as ort
import pytest
from hypothesis import HealthCheck, settings

from qdqsel.sweeps.cases import Draw

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if sys.platform == "win32":
    ort.set_default_logger_severity(3)  # Wine crashes on a logged warning


@pytest.fixture
def d():
    """Random tensors that are the same whichever tests ran before."""
    return Draw(0, 1)
