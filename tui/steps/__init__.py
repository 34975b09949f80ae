"""The five steps of the wizard, one module each."""
