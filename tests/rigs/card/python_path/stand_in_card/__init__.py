"""The part of the stand-in card that runs inside a process that has imported Paddle."""
