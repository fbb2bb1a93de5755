"""What `hpctune report` shows: in the terminal, as JSON and as a web page."""
