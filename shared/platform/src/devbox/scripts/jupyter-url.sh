#!/opt/gpuslice/bin/sh
# shellcheck shell=busybox
# gpu-dev-jupyter-url: prints Jupyter's address inside the box, with its token, once it answers.
# shellcheck source=common.sh
. /etc/gpuslice/box/common.sh

fail() {
    echo "$*" >&2
    exit 1
}

# The row says that Jupyter is on a moment before the box hears of it.
for second in $("$BOX_TOOLS/seq" 90); do
    read -r port url <"$BOX_FILES/jupyter"
    if [ -z "$port" ]; then
        [ "$second" -lt 10 ] ||
            fail "Jupyter is off. Run: gpu-dev edit ${GPU_DEV_RESERVATION_ID:0:8} --enable-jupyter"
    elif ! "$BOX_FILES/login.sh" -lc 'command -v jupyter-lab' >/dev/null; then
        fail "This image has no jupyter-lab. Install jupyterlab here, and it starts by itself."
    elif [ -s "$BOX_STATE/jupyter_token" ] &&
        "$BOX_TOOLS/nc" 127.0.0.1 "$port" -e "$BOX_TOOLS/true" 2>/dev/null; then
        echo "$url/lab?token=$("$BOX_TOOLS/cat" "$BOX_STATE/jupyter_token")"
        exit 0
    fi
    "$BOX_TOOLS/sleep" 1
done
fail "Jupyter does not answer. Its log is $BOX_STATE/jupyter.log."
