# shellcheck shell=bash
# ElasticMQ, a server that speaks Amazon SQS's protocol.

need java default-jre-headless
once sqs maven_package "$TOOLS/sqs" org.elasticmq:elasticmq-server_2.13:1.6.14
