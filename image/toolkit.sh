#!/bin/sh
# Builds /opt/gpuslice from Debian's packages: sshd, a shell and a few tools that run in any Linux
# image of the same architecture, because they bring their own C library. Run it as root in Debian.
set -eu
root=/opt/gpuslice

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    busybox-static openssh-server patchelf rsync

mkdir -p $root/bin $root/lib $root/licenses
for program in /usr/sbin/sshd /usr/lib/openssh/sftp-server /usr/bin/getent /usr/bin/rsync \
    /usr/bin/scp /usr/bin/setpriv /usr/bin/ssh /usr/bin/ssh-keygen /usr/bin/ssh-keyscan; do
    copy=$root/bin/${program##*/}
    cp "$program" "$copy"
    ldd "$program" | grep -o '/[^ ]*' | xargs cp --dereference --target-directory $root/lib
    loader=$(patchelf --print-interpreter "$program")
    # RPATH, unlike RUNPATH, also serves the libraries and outranks the image's LD_LIBRARY_PATH.
    patchelf --set-interpreter "$root/lib/${loader##*/}" --force-rpath --set-rpath $root/lib "$copy"
done

cp /bin/busybox $root/bin/
for applet in $($root/bin/busybox --list); do
    [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"
done

for notice in /usr/share/doc/*/copyright; do
    cp "$notice" "$root/licenses/$(basename "$(dirname "$notice")")"
done
