"""Wait for this rank's card."""

import paddle


def drain() -> None:
    """Return when the card has done all the work that was queued for it, by reading a new value back.

    Each step reads its loss in this way, so it needs nothing new of the driver. Device events would.
    """
    paddle.zeros([], "float32").item()
