"""Runs a function of the tests in a child process, as the service runs its tasks."""

from onnxfit.schemas.tasks import ReportingTask, Task


class Call(Task):
    def __init__(self, function, **arguments):
        self.function, self.arguments = function, arguments

    def run(self):
        return self.function(**self.arguments)


class ReportingCall(ReportingTask):
    """The function also gets the `channel`."""

    def __init__(self, function, **arguments):
        self.function, self.arguments = function, arguments

    def run(self, channel):
        return self.function(channel=channel, **self.arguments)
