"""Each guard against a fault of the libraries, taken away: the comparison that passes in test_layouts.py then fails."""

import pytest

from tests.training.rig import WITH_LORA, logs, patched

pytestmark = [pytest.mark.paddle, pytest.mark.slow, pytest.mark.extended]

TP, PP = "parallel.tp=2", "parallel.pp=2"


@pytest.mark.parametrize(
    "patch", ["tied_weight_counts_twice", "no_row_indices", "librarys_pipeline_rope", "librarys_weight_decay"]
)
def test_a_pipeline_goes_silently_wrong(patch, dense, reference, run_dir):
    dense.run(run_dir, PP, *patched(patch), workers=2)
    with pytest.raises(AssertionError, match="grad_norm"):
        reference.check_steps(dense, run_dir)


def test_stage_3_gives_large_weights_a_larger_gradient(wide, reference, run_dir):
    layout = ["parallel.sharding=2", "parallel.sharding_stage=3"]
    wide.run(run_dir, *layout, *patched("stage_3_slices_not_averaged"), workers=2)
    with pytest.raises(AssertionError, match="grad_norm"):
        reference.check_steps(wide, run_dir)


def test_resuming_under_another_tp_scrambles_gate_and_up(dense, reference, run_dir):
    dense.run(run_dir, TP, *patched("sigterm_in_step_2"), workers=2, code=143)
    dense.run(run_dir, *patched("gate_and_up_as_one_matrix_on_disk"))
    with pytest.raises(AssertionError, match="'step': 3"):
        reference.check_steps(dense, run_dir)


def test_lora_under_tp_trains_well_and_exports_wrongly(dense, reference, run_dir):
    dense.run(run_dir, TP, *WITH_LORA, *patched("gate_and_up_as_one_matrix_on_disk"), workers=2)
    reference.check_steps(dense, run_dir, lora=True)
    with pytest.raises(AssertionError):
        reference.check_model(dense, run_dir)


def test_a_tied_weight_under_two_names_has_no_state_for_one_stage(dense, run_dir):
    dense.run(run_dir, *patched("sigterm_in_step_2"), code=143)
    console = dense.run(run_dir, PP, *patched("tied_head_keeps_its_name"), workers=2, code=2)
    assert "lacks lm_head.weight" in console


def test_the_default_sharding_cannot_run_in_float32(dense, run_dir):
    dense.run(run_dir, "parallel.sharding=2", *patched("librarys_sharding_defaults"), workers=2, code=4)
    assert "amp_master_grad" in logs(run_dir)
