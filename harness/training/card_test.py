"""The card test: one small matrix product with a known result. A dead card fails it, or hangs.

The built-in trainer calls `run_on_card`. For a user's command, the agent runs this file in the command's own Python,
where the harness may not be installed, so it imports nothing of ours. The agent keeps the deadline.
"""

import os
import sys

_SIDE = 256


class WrongProduct(Exception):
    pass


def run_on_card() -> None:
    """Test the card that FLAGS_selected_xpus selects."""
    import numpy as np
    import paddle

    paddle.set_device("xpu")
    # With small whole numbers the product is exact, even where the card rounds its inputs.
    left, right = np.random.default_rng(0).integers(-2, 3, (2, _SIDE, _SIDE)).astype("float32")
    product = paddle.matmul(paddle.to_tensor(left), paddle.to_tensor(right)).numpy()
    if wrong := np.count_nonzero(~np.isclose(product, left @ right, rtol=0, atol=0.4)):
        raise WrongProduct(f"{wrong} of the {product.size} numbers of a matrix product are wrong")


if __name__ == "__main__":
    import paddle  # noqa: F401  (its seconds do not count against the card)

    print("card test: started", flush=True)  # the agent's deadline starts at this line
    run_on_card()
    sys.stdout.flush()
    os._exit(0)  # Paddle's teardown takes a second
