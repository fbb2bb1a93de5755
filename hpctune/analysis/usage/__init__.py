"""Sums over many jobs, from a ledger or from run folders."""
