# shellcheck shell=bash
# Confluent's client as an independent reader of Avro topics, and Apache's library to judge schemas.

once avro python_package "$TOOLS/avro" 'confluent-kafka[avro]==2.16.2' avro==1.12.2
