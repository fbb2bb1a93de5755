"""Follows a count that the job keeps anyway: a number that it prints, or its main loop's counter."""
