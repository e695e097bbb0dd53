"""Backups: the database and the stored files as of one moment, in a folder that either kind of database restores."""

from onnxfit.store.backup.restoring import restore_from
from onnxfit.store.backup.saving import back_up

__all__ = ["back_up", "restore_from"]
