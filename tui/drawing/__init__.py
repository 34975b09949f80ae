"""The monitor's panels as rows of text: pure functions, cheap enough to call every second."""
