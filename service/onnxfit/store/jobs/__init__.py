"""Jobs, their queue, their curves and logs, and the workers that take them."""
