"""How values, attributes and instructions are encoded between processes."""
