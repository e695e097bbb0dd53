"""The limits that a container, or any other control group, puts on this process's CPU time and memory.

They show in neither the count of cores nor the machine's memory. Versions 1 and 2 are both read, also side by side.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_OWN_PROCESS = Path("/proc/self")


def cpu_quotas(process: Path = _OWN_PROCESS) -> dict[str, float]:
    """Each quota on the process, in cores, by a key that is the same for all on this machine that share it."""
    quotas = {}
    for group in _groups("cpu", process):
        with suppress(OSError, ValueError, ZeroDivisionError):  # with no quota, a file is missing or says "max"
            names = ["cpu.max"] if (group / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                status = group.stat()  # not its path, which differs between containers
                quotas[f"{status.st_dev}:{status.st_ino}"] = quota / period
    return quotas


def usable_memory(process: Path = _OWN_PROCESS) -> int:
    """In bytes: the machine's, or the lowest limit on the process."""
    limits = [psutil.virtual_memory().total]
    for group in _groups("memory", process):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
        with suppress(OSError):  # version 1 also tells of groups above a container's own
            limits += map(int, re.findall(r"hierarchical_memory_limit (\d+)", (group / "memory.stat").read_text()))
    return min(limits)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's group and of all that it can see above that, whose limits hold for it too."""
    try:
        memberships, mounts = (
            (process / name).read_text(errors="surrogateescape").splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {name: path for line in memberships for _, names, path in [line.split(":", 2)] for name in names.split(",")}
    for mount in mounts:
        place, _, system = mount.partition(" - ")
        kind, options = system.split()[0], system.split()[-1].split(",")
        path = paths.get("" if kind == "cgroup2" else controller)
        if path is None or not (kind == "cgroup2" or (kind == "cgroup" and controller in options)):
            continue
        root, folder = map(_unescaped, place.split()[3:5])
        if (own := PurePosixPath(path)).is_relative_to(root) and ".." not in (below := own.relative_to(root)).parts:
            yield from (Path(folder, each) for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
