"""One router for each resource. A route's docstring is its description in the OpenAPI schema."""
