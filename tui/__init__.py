"""The Textual app and the command line. Nothing here holds a rule."""
