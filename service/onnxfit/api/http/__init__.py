"""What all routes share: request bodies, downloads, parameters, deadlines, logging, thread pools and errors."""
