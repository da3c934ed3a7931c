//! The same code as `opensearch`, under its other name and on OpenSearch, since no Elasticsearch is
//! packaged.

conformance!(super::opensearch::Index<true>);
