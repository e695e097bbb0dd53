"""Makes one dataset of several: of the files of one upload, or of a job's new and old rows."""
