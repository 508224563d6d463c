import pytest

from harness.examples.tiny_encoder import write_tiny_encoder
from harness.examples.tiny_model import write_tiny_model
from harness.protocol.events import Caution


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """One token a byte."""
    return write_tiny_model(tmp_path_factory.mktemp("chat"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"), corpus=["good bad 好坏"], num_hidden_layers=1)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(
        "harness.prepare.node.emit", lambda event: isinstance(event, Caution) and said.append(event.message)
    )
    return said
