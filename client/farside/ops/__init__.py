"""The op table. Importing this package defines every built-in op."""
