"""Starts the replicas of a job and passes on their messages, so that the supervisor deals with a single process."""
