# shellcheck shell=bash
# The connection pooler. Debian keeps it in /usr/sbin, which only root has on its path.

PATH=$PATH:/usr/sbin need pgbouncer
