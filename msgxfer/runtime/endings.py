"""What it means for the program when a connection stops in one way or another."""

from msgxfer.errors import ConnectionLost, Error, ProtocolError
from msgxfer.protocol.session import Ending, Session
from msgxfer.protocol.wire import StreamEnded
from msgxfer.transports.stream import Stream


def ending_for(error: BaseException, session: Session, stream: Stream) -> tuple[Ending, bool]:
    """For something that the connection's own work raised. Also says whether that is a loss."""
    kind: type[Error] = ConnectionLost
    if isinstance(error, StreamEnded):
        if _is_clean_end(session, stream):
            return session.send_ending or session.closed_here(), False
        reason = f"lost the connection to {session.peer}: {error}"
    elif isinstance(error, ProtocolError):
        kind, reason = ProtocolError, f"{session.peer} broke the protocol: {error}"
    else:
        # It may have come between any two steps of a record, so the stream can't go on.
        reason = f"aborted the connection to {session.peer} on {error!r}"
    return Ending(kind, reason), not session.peer_closing and _has_undelivered(session, stream)


def as_loss(ending: Ending) -> Ending:
    """What `close` reports for it."""
    return Ending(ending.kind, f"{ending.reason}; the last messages may not have arrived")


def has_unconfirmed(session: Session, stream: Stream) -> bool:
    """Whether the peer's side may lack part of a message whose send has returned."""
    try:
        return stream.confirmed() < session.writer.promised
    except (ProtocolError, OSError):
        return True


def _has_undelivered(session: Session, stream: Stream) -> bool:
    return has_unconfirmed(session, stream) or (session.closing and session.is_sending())


def _is_clean_end(session: Session, stream: Stream) -> bool:
    if session.peer_closing and session.inbox.ended:
        return True
    has_heard_or_said_all = session.inbox.ended or session.has_said_everything()
    return session.closing and has_heard_or_said_all and not _has_undelivered(session, stream)
