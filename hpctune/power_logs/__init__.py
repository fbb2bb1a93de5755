"""Readers of other tools' power logs, of labelled sets, and of users' tables in general."""
