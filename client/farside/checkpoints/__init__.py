"""The client's side of files: `save`, `load`, and the errands that they and `farside.files` send workers on."""
