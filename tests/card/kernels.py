"""Notices a kernel that nobody has looked for in Paddle's list for the P800."""

from pathlib import Path

import yaml

from tests.rigs import card

KNOWN = yaml.safe_load(Path(__file__).with_name("kernels.yaml").read_text())


def check_kernels(folder):
    known = {(name, dtype) for kernels in KNOWN.values() for name, dtypes in kernels.items() for dtype in dtypes}
    used = card.kernels_used(folder)
    assert ("matmul", "bfloat16") in used, "the job did not compute in bfloat16 on the card"
    assert not used - known, (
        f"new kernels: {sorted(used - known)}. Look for them in Paddle's xpu3_op_list.cc, then avoid them or add them "
        "to tests/card/kernels.yaml. docs/design/testing.md says how to find the code that asks for one."
    )
