"""A job's curves as JSON, as a table and as a plot. None is ever in memory whole."""
