"""`--ringfence-no-model-calls`."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack

import pytest

from ringfence.models.watch import ModelCheckError, Watch
from ringfence.testing.model_calls import refusing_calls


class ModelCalls:
    """Refuses every call to a model server."""

    def __init__(self, config: pytest.Config) -> None:
        self._allowed, self._watch, stack = False, Watch(), ExitStack()
        config.add_cleanup(stack.close)
        option = "--ringfence-no-model-calls"
        stack.enter_context(refusing_calls(option, self._watch, lambda: self._allowed))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._allowed = item.get_closest_marker("allow_model_calls") is not None
        self._watch.clear()
        try:
            return (yield)
        finally:
            self._allowed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        try:
            self._watch.verify()
        except ModelCheckError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
