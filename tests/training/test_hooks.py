"""A release of the libraries that no longer calls our hooks must not train."""

from importlib import metadata

import pytest

from tests.training.rig import patched

pytestmark = pytest.mark.paddle


def test_hooks_that_are_never_called_stop_the_job_before_its_first_save(dense, run_dir):
    console = dense.run(run_dir, "train.save_steps=1", *patched("library_has_new_names"), code=2)
    assert f"paddlepaddle {metadata.version('paddlepaddle')} and paddleformers 1.2.0" in console
    for harm in ("would not be clipped", "would lack the optimizer's state", "weight decay would depend"):
        assert harm in console
    assert not list(run_dir.glob("checkpoint-*"))
