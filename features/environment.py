"""Each scenario has a request of its own, as `context.request_context`."""

import sys
from pathlib import Path

from ringfence.testing import before_scenario  # noqa: F401

# So that steps can use the servers and helpers under tests/.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
