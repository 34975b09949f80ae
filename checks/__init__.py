"""Facts or logs in, Findings out. Nothing here touches the machine."""
