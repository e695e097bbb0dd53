"""Binds a streaming model: finds how it takes a row that is a whole sequence."""
