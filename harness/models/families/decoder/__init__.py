"""What the families of chat models share. They all train on paddleformers, with the layers of ERNIE 4.5."""

from harness.models.families.arguments import common_problems
from harness.models.families.decoder import limits
from harness.models.families.family import ModelFamily

DECODER = ModelFamily(
    name="decoder",
    title="",
    model_type="",
    engine="paddleformers",
    defaults={},
    problems=(limits.layout_problems, limits.setting_problems, common_problems, limits.model_problems),
    warnings=(limits.warnings,),
    weights="harness.models.families.decoder.weights:SourceModel",
    # As paddleformers' own command line sets them. docs/reference/variables.md has the evidence.
    xpu_variables={
        "BKCL_USE_AR": "1",
        "BKCL_RING_OPT": "1",
        "BKCL_RING_HOSTID_USE_RANK": "1",
        "XPU_PADDLE_L3_SIZE": "0",
        "FLAGS_use_stride_kernel": "1",
        # The mode for matrix products.
        "XPU_PADDLE_FC_LOCAL_INT16": "1",
        "XPU_AUTO_BF16_TF32": "1",
        "XPU_AUTO_BF16_TF32_RADIO": "10",
    },
)
"""A family replaces the fields in which it differs."""
