# shellcheck shell=busybox disable=SC2034
# Paths and helpers of the box's scripts. They run on the toolkit alone, in any image.

# The box's Secret: these scripts, and files that change while it runs.
BOX_FILES=/etc/gpuslice/box
# The Secret that a multinode group shares.
BOX_GROUP=/etc/gpuslice/group
# Outlives a restart of the container.
BOX_STATE=/run/gpuslice
BOX_TOOLS=/opt/gpuslice/bin
# A set-user-ID setpriv, in the image's own file system since volumes may be mounted nosuid.
BOX_BECOME=/usr/local/libexec/gpu-dev-setpriv
DEV_ID=1081
DEV_HOME=/home/dev

# give_dev MODE FILE: replaces the file with standard input, so that no reader sees half of it.
give_dev() {
    cat >"$2.new" && chown "$DEV_ID:$DEV_ID" "$2.new" && chmod "$1" "$2.new" && mv -f "$2.new" "$2"
}

is_alive() {
    [ -n "$1" ] && kill -0 "$1" 2>/dev/null
}

# Becomes a command run as dev, with the environment of an SSH session.
exec_as_dev() {
    exec "$BOX_TOOLS/env" -i HOME=$DEV_HOME USER=dev LOGNAME=dev \
        "$BOX_TOOLS/setpriv" --reuid=$DEV_ID --regid=$DEV_ID --init-groups \
        "$BOX_FILES/login.sh" -c 'exec "$@"' dev "$@"
}

# The end of the reservation, for people. It is not known until the box is active.
end_time() {
    local expires
    read -r expires <"$BOX_FILES/expires"
    [ -n "$expires" ] && "$BOX_TOOLS/date" -u -d "@$expires" '+%Y-%m-%d %H:%M UTC'
}
