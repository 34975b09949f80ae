"""The same pipeline or command on a scheduler's nodes, or on plain hosts."""
