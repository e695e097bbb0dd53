"""How the names of classes are compared, for boxes and masks alike."""

import re

BACKGROUND = "background"  # the name of the class that is no object


def plain_name(name: str | int) -> str:
    """Spell a class so that `__background__` equals `Background`, and `potted_plant` equals `pottedplant`."""
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def is_background(name: str | int) -> bool:
    return plain_name(name) in (BACKGROUND, "noobject")
