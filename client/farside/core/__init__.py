"""Names, dtypes, errors and encodings that the client and the worker share."""
