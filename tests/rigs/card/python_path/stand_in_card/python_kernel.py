"""Turns a function of plain Paddle operators into what the log shows as one kernel, with one gradient kernel."""

import contextlib
import ctypes
import functools
import os

import paddle

PLUGIN = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libstand_in_card.so"))


@functools.cache
def _log(kernel, dtype):
    with open(os.environ["STAND_IN_KERNEL_LOG"], "a") as file:
        file.write(f"{kernel} {str(dtype).removeprefix('paddle.')}\n")


@contextlib.contextmanager
def as_one_kernel(name, dtype):
    """Log `name`, and none of the kernels that run inside."""
    _log(name, dtype)
    PLUGIN.ChangeLogPauses(1)
    try:
        with paddle.amp.auto_cast(enable=False):
            yield
    finally:
        PLUGIN.ChangeLogPauses(-1)


def require(condition, kernel, what):
    """Refuse what the real kernel refuses."""
    if not condition:
        raise ValueError(f"(InvalidArgument) {kernel} needs {what}")


def _float32_leaf(tensor):
    leaf = tensor.detach().astype("float32").detach()
    leaf.stop_gradient = False
    return leaf


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


class _Differentiable(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, name, function, *inputs):
        context.name, context.function = name, function
        context.wanted = [not tensor.stop_gradient for tensor in inputs]
        context.save_for_backward(*inputs)
        with as_one_kernel(name, inputs[0].dtype):
            results = _as_tuple(function(*(tensor.astype("float32") for tensor in inputs)))
            outputs = [result.astype(like.dtype).clone() for result, like in zip(results, inputs, strict=False)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @staticmethod
    def backward(context, *output_gradients):
        inputs = context.saved_tensor()
        with as_one_kernel(f"{context.name}_grad", inputs[0].dtype):
            with paddle.enable_grad():
                leaves = [_float32_leaf(tensor) for tensor in inputs]
                results = _as_tuple(context.function(*leaves))
                paddle.autograd.backward(results, [gradient.astype("float32") for gradient in output_gradients])
            pairs = zip(inputs, leaves, context.wanted, strict=True)
            return tuple(leaf.grad.astype(tensor.dtype) if wanted else None for tensor, leaf, wanted in pairs)


def run_kernel(name, function, *inputs):
    """`function` gets the inputs in float32. Its first result gets the first input's dtype, and so on."""
    return _Differentiable.apply(name, function, *inputs)
