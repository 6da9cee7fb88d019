"""What a program is made of: nodes, loops and stages. A verifier checks one, a printer shows it."""
