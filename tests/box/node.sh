#!/bin/sh
# node.sh NAME ADDRESS is the first process of a real node's namespaces. It runs in the directory
# that node.py prepared. When it ends, so does everything that it started.
set -eu
hostname "$1"

for folder in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs $folder
done

# The kubelet would set these for the whole machine. It is shown files that have its values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

containerd --config containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.2
done
ctr --connect-timeout 120s --namespace k8s.io images import images.tar
ctr --namespace k8s.io images import gateway.tar
rm images.tar gateway.tar
kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip "$2" &
echo $! >/run/kubelet.pid
kube-proxy --config kube-proxy.json &
wait $!
