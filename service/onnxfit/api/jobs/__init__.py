"""The routes of jobs, with their events, curves and graphs."""
