"""The limit on open files. Each connection takes one, and a shell or systemd often allows only 1,024."""

import resource
from contextlib import suppress

_WANTED = 2**16


def raise_open_file_limit() -> int:
    """Raise this process's limit on open files to 65,536, or as near as the system allows. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
