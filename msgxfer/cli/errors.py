"""How a command fails."""


class CommandError(Exception):
    """A failure that the user can mend, shown as one line with no traceback."""


def describe(error: BaseException) -> str:
    """The error's message on one line, with its root cause where that says more."""
    text = str(error) or type(error).__name__
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    if root is not error and str(root) not in text:
        text += f" ({root})"
    return " ".join(text.split())
