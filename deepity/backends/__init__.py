"""Back ends run programs. They know ops, and nothing of layers or learning."""
