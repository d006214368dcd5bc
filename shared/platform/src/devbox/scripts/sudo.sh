#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# sudo for images that have none: its common options, with the environment always kept.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh

user=root shell=''
while getopts EHnisu: option; do
    case $option in
    u) user=$OPTARG ;;
    i | s) shell=${SHELL:-$BOX_TOOLS/sh} ;;
    E | H | n) ;;
    *)
        echo "This image has no sudo of its own; this one takes -E -H -i -n -s and -u USER." >&2
        exit 1
        ;;
    esac
done
shift $((OPTIND - 1))
[ $# != 0 ] || set -- "${shell:?give a command, or -s for a shell}"

IFS=: read -r name _ uid gid _ home _ <<EOF
$("$BOX_TOOLS/getent" passwd "$user")
EOF
exec "$BOX_BECOME" --reuid="${uid:?no such user}" --regid="$gid" --init-groups \
    "$BOX_TOOLS/env" HOME="$home" USER="$name" LOGNAME="$name" SUDO_USER="$USER" "$@"
