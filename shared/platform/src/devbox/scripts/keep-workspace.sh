#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# Runs in the user's own image, before the box: its /workspace is about to be hidden by a volume.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh

[ -d /workspace ] || exit 0
"$TOOLS/cp" -a /workspace/. /mnt/gpuslice-workspace/ &&
    "$TOOLS/chown" -hR "$DEV_ID:$DEV_ID" /mnt/gpuslice-workspace
