"""The signals that stop a command or a service."""

import signal


def stop_signals() -> list[int]:
    """Return the signals that stop a program.

    SIGINT counts even where a shell has started it with that ignored. An ignored SIGHUP does not, for `nohup`.
    """
    signals: list[int] = [signal.SIGINT, signal.SIGTERM]
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none
    if hangup and signal.getsignal(hangup) != signal.SIG_IGN:
        signals.append(hangup)
    return signals
