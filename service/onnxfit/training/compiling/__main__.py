"""The compiler's process: `python -m onnxfit.training.compiling FOLDER`."""

import gc
import os
import sys
import traceback
from pathlib import Path

from onnxfit.errors import first_line

if __name__ == "__main__":
    gc.set_threshold(500_000)  # garbage collection would take a fifth of the time, most of it during imports
    try:
        from onnxfit.training.compiling.inductor import compile_step

        compile_step(Path(sys.argv[1]).absolute())
    except Exception as error:
        traceback.print_exc()
        sys.exit(first_line(error))  # the last line of the log is what the job reports
    os._exit(0)  # an orderly shutdown of torch takes a second or more
