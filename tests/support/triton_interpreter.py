"""Running Triton kernels on CPU tensors."""

import os


def switch_on():
    """For the whole process, and before anything has imported Triton."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.runtime import interpreter

    _patch_once_per_function(interpreter.InterpretedFunction)
    if triton.__version__.startswith("3.6."):
        _repair_loop_bounds(interpreter)


def _patch_once_per_function(function_type):
    """Each call from one kernel function to another patches the whole language anew, which takes most of the time."""
    patch_and_call, called = function_type.__call__, set()

    def call(function, *arguments, **keywords):
        if function.fn in called:
            return function.rewrite()(*arguments, **keywords)
        called.add(function.fn)
        return patch_and_call(function, *arguments, **keywords)

    function_type.__call__ = call


def _repair_loop_bounds(interpreter):
    """Triton 3.6 gets them by `int()` of a one-element vector, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
