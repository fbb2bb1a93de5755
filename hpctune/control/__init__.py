"""Between a window or a reading and a knob write, a message or an account entry. No I/O, clock or thread.

The agent drives it with real processes and files, and the simulator with models.
"""
