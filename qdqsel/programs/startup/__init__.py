"""What runs inside the user's program from its start. This folder is put on its path, so its names are prefixed."""
