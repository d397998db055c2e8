"""Who is moving a connection's bytes, and so what its reactor's events and turns should do.

    WAITING   Nobody. The stream is armed, and an event on it starts work.
    BUSY      The reactor, which has more to do in its next turn. Events are ignored.
    CALLING   A call, within this turn. The stream is disarmed, and the next turn arms it.
    STARVED   The same, but the call has just spun and found the wire empty.
    YIELDED   A call whose share of the turn is spent. It takes the next turn's share itself.

Every state but WAITING has a turn scheduled, so a connection is never forgotten.
"""

WAITING, BUSY, CALLING, STARVED, YIELDED = range(5)

# The events.
CALL_BEGAN, WIRE_EMPTY, CALL_YIELDED, TURN_BEGAN, WORK_LEFT = range(5)

# An event leaves any state that isn't listed as it is.
TRANSITIONS = {
    CALL_BEGAN: {WAITING: CALLING, BUSY: CALLING, STARVED: CALLING},
    WIRE_EMPTY: {CALLING: STARVED},
    CALL_YIELDED: {CALLING: YIELDED, STARVED: YIELDED},
    TURN_BEGAN: {CALLING: WAITING, STARVED: WAITING, BUSY: WAITING, YIELDED: BUSY},
    WORK_LEFT: {WAITING: BUSY},
}

NEXT_STATE = bytes(
    TRANSITIONS[event].get(state, state) for event in sorted(TRANSITIONS) for state in range(5)
)
"""The same, at `5 * event + state`."""
