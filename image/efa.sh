#!/bin/sh
# Installs the version $1 of AWS's user-space stack for EFA: rdma-core, libfabric and NCCL's plugin.
# An EKS node has only the kernel's side, and without the rest NCCL falls back to TCP in silence.
set -eu
cd "$(mktemp -d)"
curl --fail --silent --show-error --location --output installer.tar.gz \
    "https://efa-installer.amazonaws.com/aws-efa-installer-$1.tar.gz"
tar --extract --file installer.tar.gz --strip-components 1

apt-get update
./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify
printf '%s\n' /opt/amazon/efa/lib /opt/amazon/ofi-nccl/lib >/etc/ld.so.conf.d/gpuslice-efa.conf
ldconfig
rm -rf "$PWD" /var/lib/apt/lists/*

if ! ldconfig -p | grep -q libnccl-net; then
    echo "The EFA installer left no NCCL plugin. Build with another EFA_VERSION." >&2
    exit 1
fi
