import anyio
import pytest

from onnxfit.api.http.together import both


def test_each_call_may_wait_for_the_other():
    async def run():
        here, there = anyio.Event(), anyio.Event()

        async def meet(own, other, name):
            own.set()
            await other.wait()
            return name

        return await both(lambda: meet(here, there, "first"), lambda: meet(there, here, "second"))

    assert anyio.run(run) == ("first", "second")


async def fail(error, seconds=0):
    await anyio.sleep(seconds)
    raise error


def test_failure_of_the_first_is_raised_even_if_the_second_fails_sooner():
    with pytest.raises(KeyError):
        anyio.run(both, lambda: fail(KeyError(), 0.02), lambda: fail(IndexError()))


def test_failure_of_the_first_ends_the_second():
    with pytest.raises(KeyError):
        anyio.run(both, lambda: fail(KeyError()), anyio.sleep_forever)


def test_failure_of_the_second_is_raised_after_the_first_has_succeeded():
    with pytest.raises(IndexError):
        anyio.run(both, lambda: anyio.sleep(0.02), lambda: fail(IndexError()))
