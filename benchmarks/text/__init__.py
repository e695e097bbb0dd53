"""Text jobs with no settings, beside the usual tools for them."""
