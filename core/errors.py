"""The one error that is shown to the user as it is."""


class UserError(Exception):
    """Wrong use or unreadable input. The message names the cause and, where it can, the way out."""


def describe_os_error(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}" if error.filename else reason
