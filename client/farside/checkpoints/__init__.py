"""The client's side of files: `save`, `load`, and the file ops that they and `farside.files` have workers run."""
