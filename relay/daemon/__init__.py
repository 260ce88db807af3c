"""The long-running relay. `main` wires it together, and `pump` is its heart."""
