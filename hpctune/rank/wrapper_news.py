"""What a rank's wrapper tells its watcher: signals, and last of all the exit status."""

import os

from hpctune.protocol import messages


class WrapperNews:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.ended = False
        self.exit_status: int | None = None  # It stays None if the wrapper is killed.

    def read(self) -> list[messages.FromWatcher]:
        """Notes the program's end, and gives what the agent must hear at once."""
        try:
            words = os.read(self.descriptor, 1 << 16).split()
        except BlockingIOError:
            return []
        self.exit_status = next((int(word) for word in words if word.isdigit()), self.exit_status)
        self.ended = not words or self.exit_status is not None
        news: dict[bytes, messages.FromWatcher] = {
            b"stopping": messages.Stopping(),
            b"interrupted": messages.Cancelled(),
        }
        return [message for word, message in news.items() if word in words]
