"""Settings of the interpreter, for the commands that run requests beside a model's thread."""

import gc
import sys


def tune_interpreter() -> None:
    """Keep the GIL and the garbage collector from delaying a model's steps."""
    # A model's thread needs the GIL between steps, and shouldn't wait 5 ms for a thread that renders a template.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # full collections would otherwise walk every imported module, and stall the streams
