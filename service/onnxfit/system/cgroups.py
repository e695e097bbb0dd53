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
    """The CPU quotas on the process, in cores. Processes on this machine that share a quota get the same key for it."""
    quotas = {}
    for group in _groups("cpu", process):
        with suppress(OSError, ValueError, ZeroDivisionError):  # with no quota, a file is missing or says "max"
            names = ["cpu.max"] if (group / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            text = " ".join((group / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                status = group.stat()  # not its path, which differs between containers
                quotas[f"{status.st_dev}:{status.st_ino}"] = quota / period
    return quotas


def usable_memory(process: Path = _OWN_PROCESS) -> int:
    """The bytes of memory that the process may use: the machine's, or the lowest limit on the process."""
    limits = [psutil.virtual_memory().total]
    for group in _groups("memory", process):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
        with suppress(OSError):  # version 1 also tells of groups above a container's own
            limits += map(int, re.findall(r"hierarchical_memory_limit (\d+)", (group / "memory.stat").read_text()))
    return min(limits)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's control group and of its visible ancestors, whose limits hold for it too."""
    try:
        memberships = (process / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (process / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    paths: dict[str, str] = {}  # by controller; version 2 has one group for all, under ""
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), group)

    for mount in mounts:
        # As in "30 25 0:26 ROOT MOUNT_POINT rw - TYPE SOURCE OPTIONS".
        place, _, file_system = mount.partition(" - ")
        kind, *_, options = file_system.split()
        if kind == "cgroup2":
            path = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            path = paths.get(controller)
        else:
            continue
        root, mount_point = map(_unescaped, place.split()[3:5])
        if path is None or not PurePosixPath(path).is_relative_to(root):
            continue
        below_root = PurePosixPath(path).relative_to(root)
        if ".." not in below_root.parts:
            yield from (Path(mount_point, folder) for folder in (below_root, *below_root.parents))


def _unescaped(path: str) -> str:
    """Undo the octal escapes that `mountinfo` writes for spaces and the like."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
