# shellcheck shell=bash
# Sourced by the other scripts: where things are, and the helpers they share.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=$ROOT/.tools
# Under root some servers run as nobody, who may not be able to enter the checkout.
PUBLIC_TOOLS=$TOOLS
((EUID != 0)) || PUBLIC_TOOLS=/opt/graphtap

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# Prints the comment that opens the running script.
usage() {
  sed -n '/^# shellcheck/q; /^[^#]/q; 2,$s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# Prints the folder of Postgres's programs: conda-forge's build of version $GRAPHTAP_PG if that is
# set, else the newest that the system has. Prints nothing if there is none.
postgres_bin() {
  if [[ -n ${GRAPHTAP_PG:-} ]]; then
    echo "$PUBLIC_TOOLS/postgres-$GRAPHTAP_PG/bin"
  else
    { compgen -G '/usr/lib/postgresql/*/bin/initdb' || command -v initdb || true; } | sort -V | tail -n 1 | sed 's,/initdb$,,'
  fi
}

listening() { (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# free_ports COUNT: prints the first of so many free loopback ports in a row, below the range that
# outgoing connections take.
free_ports() {
  local first=$((30000 + RANDOM % 2000)) port
  for ((port = first; port < first + $1; port++)); do
    if listening "$port"; then first=$((port + 1)); fi
  done
  echo "$first"
}

# Called between tries. A script can redefine it to give up early.
while_waiting() { :; }

# wait_for WHAT COMMAND...: retries the command for up to two minutes.
wait_for() {
  local what=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    while_waiting
    ((SECONDS < deadline)) || die "gave up waiting for $what"
    sleep 0.1
  done
}

# rpc PORT METHOD PARAMS: a JSON-RPC call on loopback. Prints the reply, and fails on an error.
rpc() {
  local reply
  reply=$(curl -sS --noproxy '*' -H 'content-type: application/json' "http://127.0.0.1:$1" \
    -d "{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"$2\",\"params\":$3}") || return
  echo "$reply"
  [[ $reply != *'"error":'* ]]
}
