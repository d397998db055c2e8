"""Moving bytes between GPU memory and the protocol, through CuPy.

No stream of msgxfer's ever waits for a caller's work. A copy is only issued once its gate has
opened, so a slow kernel holds up no other message's copies, and a cancelled call waits only for
copies that are running. Importing these modules doesn't import CuPy.
"""
