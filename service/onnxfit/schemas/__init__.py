"""The data that passes between the parts of the service, and out to its clients. No torch."""
