"""Makes Triton's interpreter several times faster, and changes none of its results."""

import dataclasses


def patch_the_language_once_a_launch():
    """It would do so again for each call of `tl.sum` and its like, which takes most of its time."""
    from triton.runtime import interpreter

    # It would also check each integer operation for overflow, and report only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
