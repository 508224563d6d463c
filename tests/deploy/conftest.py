import pytest

from tests.deploy.image import Builder


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """The CPU image. Its users share the xdist group `image`."""
    with Builder(tmp_path_factory.mktemp("images")) as builder:
        builder.make_base()
        yield builder.build("cpu", BASE="localhost/base", EXTRAS="cpu,paddleformers")
