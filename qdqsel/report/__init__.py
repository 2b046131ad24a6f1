"""What qdqsel found, as data, in the terminal and as HTML."""
