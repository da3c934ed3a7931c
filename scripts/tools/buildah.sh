# shellcheck shell=bash
# Builds and runs images without a daemon.

need buildah
