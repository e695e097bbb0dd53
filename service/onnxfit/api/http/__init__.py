"""What all routes share: request bodies, parameters, deadlines, logging and the shape of errors."""
