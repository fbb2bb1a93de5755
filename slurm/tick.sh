#!/bin/sh
# Reads the energy counters for hpctune's ledger. Run it each minute, from cron or as Slurm's HealthCheckProgram.
# A copy needs the path of the command here, unless that is /usr/local/bin/hpctune or /usr/bin/hpctune.
hpctune=

PATH=${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin # Slurm sets none
here=$(dirname "$(readlink -f "$0")")
case $here in
  */share/hpctune/slurm) beside=${here%/share/hpctune/slurm}/bin/hpctune ;;
  *) beside=$here/../.venv/bin/hpctune ;; # a checkout
esac
[ -z "$hpctune" ] && [ -x "$beside" ] && hpctune=$beside

cd / && timeout -s KILL 30 "${hpctune:-hpctune}" tick </dev/null
exit 0
