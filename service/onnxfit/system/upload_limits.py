"""The default of a setting that the tasks need too. They do without `settings`, which is slow to import."""

DEFAULT_MAX_UNPACKED_SIZE = 64 * 2**30
