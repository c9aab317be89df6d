import pickle

import pytest

from ringfence import Agent
from ringfence.errors import ModelError
from tests.models.server import KEY, FakeServer, error


def test_a_model_error_crosses_to_another_process_without_the_key():
    with FakeServer(error(404)) as server, pytest.raises(ModelError) as caught:
        Agent(model=server.model()).run_sync("go")
    sent = pickle.dumps(caught.value)
    arrived = pickle.loads(sent)
    assert (str(arrived), arrived.status, arrived.result) == (str(caught.value), 404, None)
    assert KEY.encode() not in sent
