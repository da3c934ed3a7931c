# shellcheck shell=bash
# Apache Flink's SQL engine, with RocksDB and Kafka: a reader of graphtap's topics, and a peer in the benchmark.

# compile_runner CHECKSUM: the checksum is there so that an edit compiles it again.
compile_runner() {
  javac -Xlint:all -Werror -proc:none -cp "$TOOLS/flink/libs/*" -d "$TOOLS/flink/classes" "$runner"
}

runner=$ROOT/scripts/services/FlinkSql.java
need javac default-jdk-headless
once flink maven_package "$TOOLS/flink/libs" \
  org.apache.flink:flink-{clients,table-api-java-uber,table-planner-loader,table-runtime}:2.3.0 \
  org.apache.flink:flink-{json,connector-base,connector-files,statebackend-rocksdb}:2.3.0 \
  org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2 org.slf4j:slf4j-simple:1.7.36
once flink-runner compile_runner "$(cksum <"$runner")"
