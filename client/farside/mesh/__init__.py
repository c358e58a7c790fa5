"""The mesh: one device made of several, on which a tensor is one array that is split among them or replicated."""
