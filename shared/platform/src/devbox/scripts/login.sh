#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# The login shell of dev: gives a session the container's environment, then becomes a real shell.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh
# shellcheck source=/dev/null
. "$BOX_STATE/environment"

for SHELL in "$GPU_DEV_SHELL" /bin/bash /usr/bin/bash /bin/sh "$BOX_TOOLS/sh"; do
    [ ! -x "$SHELL" ] || break
done
export SHELL
# bash reads ~/.bashrc for a remote command only if no other shell came first.
unset SHLVL
[ $# = 0 ] || exec "$SHELL" "$@"

if [ -t 1 ]; then
    "$BOX_TOOLS/cat" "$BOX_FILES/message"
    if ends=$(end_time); then echo "It ends at $ends."; fi
    if [ -n "${GPU_DEV_SCRATCH_MIB:-}" ]; then
        echo "Outside its disk it can hold $((GPU_DEV_SCRATCH_MIB / 1024)) GiB of files. More would end it."
    fi
    echo
fi
exec "$SHELL" -l
