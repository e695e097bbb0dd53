"""Starts the replicas of a job, and stands in for them towards its supervisor, who sees one process as ever."""
