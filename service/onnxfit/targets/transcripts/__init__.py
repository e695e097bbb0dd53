"""Matches texts to the frames and the alphabet of a recogniser, for the loss `ctc`."""
