"""Five faults that agent applications have, and the same applications on ringfence."""

from pathlib import Path

import pytest

import ringfence
from tests.audit.support import summary

APPS = Path(__file__).parent / "apps"
SOURCE = Path(ringfence.__file__).parent
FAULTS = {
    "active_document": ["high global-rebound active_document._active_document_id"],
    "prompt_cache": [
        "high global-rebound prompt_cache._cached_prompt",
        "high unlocked-cache prompt_cache._cached_key",
    ],
    "run_registry": ["medium unbounded-registry run_registry._runs"],
    "handler_map": [
        "medium unlocked-cache handler_map.Facade._handler_map",
        "low unbounded-registry handler_map.Facade._services",
    ],
    "result_list": [
        "high shared-container result_list._results",
        "high check-then-await result_list._results in result_list.assign",
    ],
}


@pytest.mark.parametrize("app", FAULTS)
def test_the_fault_is_caught_and_its_ringfence_version_is_clean(app):
    assert summary(APPS / "faulty" / f"{app}.py") == FAULTS[app]
    assert summary(APPS / "fenced" / f"{app}.py") == []


def test_ringfence_itself_has_no_findings():
    assert summary(SOURCE) == []
