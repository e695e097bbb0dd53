"""A real attempt whose planning lasts until a test lets it go on."""

import ctypes
import os


def train(channel, task, gate):
    """`gate` is a named pipe. Opening it to write ends the wait."""
    from onnxfit.tasks.train import attempt

    def held(*arguments):
        while holding_the_lock.open(os.fsencode(gate), os.O_RDONLY) < 0:  # a request to stop interrupts it
            pass
        return make_plan(*arguments)

    holding_the_lock, make_plan = ctypes.PyDLL(None), attempt.make_plan
    attempt.make_plan = held
    return task.run(channel)
