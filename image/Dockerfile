# The default dev image. Any Debian or Ubuntu image can be the base:
#   docker build --build-arg BASE=ubuntu:24.04 --build-arg PYTHON_PACKAGES=jupyterlab image/
ARG BASE=nvidia/cuda:12.8.1-cudnn-devel-ubuntu24.04

# Every box runs its sshd and its start-up scripts from this, also in users' own images.
FROM debian:bookworm-slim AS toolkit
COPY toolkit.sh /
RUN /toolkit.sh

FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bash-completion build-essential ca-certificates ccache cmake curl gdb git htop jq less \
        nano ninja-build openssh-client python3-dev python3-venv rsync sudo tmux unzip vim zsh \
    && rm -rf /var/lib/apt/lists/* \
    && touch /etc/skel/.zshrc

# Owned by dev (1081), so that pip needs no sudo.
ARG PYTHON_PACKAGES="gpu-dev jupyterlab numpy torch uv"
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir ${PYTHON_PACKAGES} \
    && chown -R 1081:1081 /opt/venv
ENV PATH=/opt/venv/bin:${PATH} LANG=C.UTF-8

COPY --from=toolkit /opt/gpuslice /opt/gpuslice
