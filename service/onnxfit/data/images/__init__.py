"""Images: from an uploaded archive to stored files, and from those to arrays."""
