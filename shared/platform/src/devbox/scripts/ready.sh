#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# The pod's probes. `ready.sh first` makes a real handshake; later ones spare sshd's log.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh

read -r pid <"$BOX_STATE/sshd.pid" && is_alive "$pid" || exit 1
[ "$1" = first ] || exit 0
[ -z "$MULTINODE_HOSTS" ] || [ -f "$BOX_STATE/peers" ] || exit 1
read -r port _ <"$BOX_FILES/ssh_ports"
[ -n "$("$BOX_TOOLS/env" -i "$BOX_TOOLS/ssh-keyscan" -t ed25519 -p "$port" 127.0.0.1)" ]
