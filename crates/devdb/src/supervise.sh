# shellcheck shell=sh
# Runs the server "$@" and ends with it. A line on standard input names the signal to stop it with.
# The input closes however our parent ends, and that stops the server too.
exec 8<&0
"$@" 8<&- &
server=$!
{
    read -r signal <&8
    # Repeated, since a server that has only just started still ignores it.
    while kill -s "${signal:-INT}" "$server"; do sleep 1; done
} 9<&- &
watcher=$!
wait "$server"
kill "$watcher"
