#!/bin/sh
# hpctune's hooks for Slurm. This one script is installed under three names:
#   prolog.sh and epilog.sh are for Prolog= and Epilog= in slurm.conf;
#   tick.sh reads the energy counters for the ledger. Run it each minute, from cron or as HealthCheckProgram.
# Name them where they were installed, or link to them.
# A copy needs the path of the command here, unless that is /usr/local/bin/hpctune or /usr/bin/hpctune.
hpctune=

PATH=${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin # Slurm sets none.
here=$(dirname "$(readlink -f "$0")")
case $here in
  */share/hpctune/slurm) beside=${here%/share/hpctune/slurm}/bin/hpctune ;;
  *) beside=$here/../.venv/bin/hpctune ;; # This is a checkout.
esac
[ -z "$hpctune" ] && [ -x "$beside" ] && hpctune=$beside

# The script's name says which hook it is. Under a name of your own, the link's target or Slurm does.
hook=tick
for name in "${0##*/}" "$(basename "$(readlink "$0")")" "${SLURM_SCRIPT_CONTEXT-}"; do
  case $name in
    prolog.sh | epilog.sh | tick.sh) hook=${name%.sh} && break ;;
    prolog_slurmd | epilog_slurmd) hook=${name%_slurmd} ;;
  esac
done

cd / && timeout -s KILL 30 "${hpctune:-hpctune}" "$hook" </dev/null
# A failure drains the node. Only the epilog's 75 may: a restore failed, and the site has asked for that.
[ $? -eq 75 ] && [ "$hook" = epilog ] && exit 1
exit 0
