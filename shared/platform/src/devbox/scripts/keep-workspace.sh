#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# Runs in the user's own image, before the box: its /workspace is about to be hidden by a volume.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh

# It runs again if the node reboots, and must not undo the user's edits.
[ -d /workspace ] && [ ! -e "$BOX_STATE/workspace-done" ] || exit 0
"$BOX_TOOLS/cp" -a /workspace/. /mnt/gpuslice-workspace/ &&
    "$BOX_TOOLS/chown" -hR "$DEV_ID:$DEV_ID" /mnt/gpuslice-workspace &&
    : >"$BOX_STATE/workspace-done"
