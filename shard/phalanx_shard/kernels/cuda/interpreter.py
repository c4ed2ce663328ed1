"""Keeps Triton's interpreter working with current NumPy. Nothing here runs on a GPU."""

from functools import cache
from typing import Any

import triton


@cache
def repair() -> None:
    """Triton 3.6 gets a loop's bounds by `int()` of a one-element vector, which NumPy 2.4 refuses."""
    if not (triton.knobs.runtime.interpret and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
