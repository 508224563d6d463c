from tests.training.conftest import dense, moe, reference

__all__ = ["dense", "moe", "reference"]
