"""Builds C++ on the machine that runs it, and keeps the result. None of this needs torch."""
