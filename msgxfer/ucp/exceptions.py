"""ucx-py's exceptions. As there, only UCXConfigError is a UCXError."""


class UCXBaseException(Exception):
    """The root."""


class UCXError(UCXBaseException):
    """A call can't be carried out."""


class UCXConfigError(UCXError):
    """A setting is malformed."""


class UCXCloseError(UCXBaseException):
    """The endpoint had closed before the call."""


class UCXCanceled(UCXBaseException):
    """The endpoint closed while the call was waiting."""


class UCXConnectionReset(UCXBaseException):
    """The peer died or aborted."""


class UCXMsgTruncated(UCXBaseException):
    """The message and the buffer differ in size. The message is consumed."""


class UCXNotConnected(UCXBaseException):
    """The peer refused the connection, or didn't answer in time."""


class UCXUnreachable(UCXBaseException):
    """The peer's host can't be found or reached."""
