"""The stand-in card's own promises, which other tests rely on."""

import subprocess
import sys

import pytest

from tests.rigs import card
from tests.rigs.commands import clean_env

pytestmark = [pytest.mark.slow, pytest.mark.paddle]

MULTIPLY_ON_EACH_CARD = """
import paddle

for device in ("xpu:0", "xpu:1"):
    paddle.set_device(device)
    x = paddle.to_tensor([[1.0, 2.0]], "bfloat16")
    print(paddle.matmul(x, x, transpose_y=True).astype("float32").item())
"""

NORMALISE = """
import paddle

paddle.set_device("xpu")
x, scale = (paddle.to_tensor([3.0, 4.0], stop_gradient=False) for _ in range(2))
paddle.autograd.backward([paddle._C_ops.fused_rms_norm_ext(x, scale, 0.0)[0]], [paddle.to_tensor([1.0, 0.0])])
"""


def run_script(script, env):
    return subprocess.check_output([sys.executable, "-c", script], env=clean_env(**env), text=True, timeout=120)


def test_only_the_card_that_is_named_goes_wrong(tmp_path):
    env = card.environment(tmp_path, wrong_card=0) | {"XPU_VISIBLE_DEVICES": "5,0"}
    sound, wrong = map(float, run_script(MULTIPLY_ON_EACH_CARD, env).split())
    assert sound == 5
    assert wrong != 5
    assert ("matmul", "bfloat16") in card.kernels_used(tmp_path)


def test_a_kernel_in_python_is_logged_without_its_parts(tmp_path):
    run_script(NORMALISE, card.environment(tmp_path))
    names = {name for name, _ in card.kernels_used(tmp_path)}
    assert {"fused_rms_norm_ext", "fused_rms_norm_ext_grad"} <= names
    assert not names & {"sqrt", "sqrt_grad", "mean", "divide"}


def test_the_installed_paddle_is_the_xpu_build_and_is_not_imported_unasked(tmp_path):
    script = """
import sys
from harness.planning.installation import check_installation
print(check_installation("paddleformers", "xpu"), "paddle" in sys.modules)
"""
    assert run_script(script, card.environment(tmp_path)) == "[] False\n"
