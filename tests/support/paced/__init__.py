"""An MPI program and a node whose true time and energy are known. They share no code or model with hpctune.

The program's work is paced by the wall clock, at the speed that the node's clocks allow. So a busy host
hardly changes the truth, and neither does hpctune's overhead.
"""
