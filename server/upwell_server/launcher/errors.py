"""The launcher's one error."""


class LaunchError(Exception):
    """The server cannot start or go on. The message is one line that a user can act on."""
