"""Views of plain data, for the terminal and the browser."""
