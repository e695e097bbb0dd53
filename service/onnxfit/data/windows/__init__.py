"""Cuts a long table into windows. `times.py` reads when each row is, `steps.py` finds the gaps between those times,
`runs.py` sorts the rows into unbroken runs, and `columns.py` reads windows from the runs on demand.
"""
