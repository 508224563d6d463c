"""`--predict` in the 21B recipe's layout, on the stand-in card."""

from tests.after_training.rig import predictions_in
from tests.card.kernels import check_kernels
from tests.card.rig import MARKS, train_on_cards

pytestmark = MARKS


def test_experts_in_bfloat16_predict_mostly_as_in_float32(moe, reference, tmp_path):
    """Random weights give close logits, so rounding sends some replies another way."""
    file, layout = moe.folder / "eval.jsonl", ["parallel.tp=2", "parallel.sequence_parallel=true"]
    train_on_cards(tmp_path, [moe.folder / "recipe.yaml", *layout, "--predict", file, "--max-new-tokens", 4], cards=2)
    expected = reference.ask("predict", model=moe.folder / "base", data=file, tokens=4)
    assert sum(ours == theirs for ours, theirs in zip(predictions_in(tmp_path / "run"), expected, strict=True)) >= 8
    check_kernels(tmp_path)
