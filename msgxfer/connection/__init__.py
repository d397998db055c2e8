"""From an address to an endpoint: listening, connecting, the handshake and the upgrades."""
