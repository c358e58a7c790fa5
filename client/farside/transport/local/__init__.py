"""The paths between processes of one user on one Linux host: a Unix socket for messages, and shared memory for bulk."""
