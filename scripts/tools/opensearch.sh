# shellcheck shell=bash
# OpenSearch, with its own Java.

[[ -x $PUBLIC_TOOLS/opensearch/libexec/opensearch/bin/opensearch ]] ||
  conda_package "$PUBLIC_TOOLS/opensearch" opensearch=3.5
# The package lacks this empty folder, which the server's user may not make.
mkdir -p "$PUBLIC_TOOLS/opensearch/libexec/opensearch/plugins"
