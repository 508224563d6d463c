from tests.data.conftest import chat_model, encoder
from tests.training.conftest import dense, moe, reference, run_dir, wide

__all__ = ["chat_model", "dense", "encoder", "moe", "reference", "run_dir", "wide"]
