# shellcheck shell=sh
# Removes the folder $1 once standard input closes, which it does however our parent ends.
read -r _

# The server is stopping for the same reason. Let it, so that it frees its shared memory.
tries=100
while [ -e "$1/data/postmaster.pid" ] && [ $((tries -= 1)) -gt 0 ]; do sleep 0.1; done

# An initdb that is still running can add a file behind rm's back.
rm -rf -- "$1" || { sleep 5 && rm -rf -- "$1"; }
