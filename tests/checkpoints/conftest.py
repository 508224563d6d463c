from tests.training.conftest import dense, reference, run_dir, wide

__all__ = ["dense", "reference", "run_dir", "wide"]
