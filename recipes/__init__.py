"""Facts and options in, a Plan out. Nothing here runs a command."""
