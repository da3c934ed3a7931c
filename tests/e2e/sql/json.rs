//! The JSON functions.

use super::{assert_fails, assert_same_query, evaluate};
use crate::support::*;

/// The examples in Flink's documentation.
const DOCUMENTED: &str = r#"
'1' IS JSON AND '[]' IS JSON AND '"abc"' IS JSON AND '1' IS JSON SCALAR AND '{}' IS JSON OBJECT => true
'abc' IS JSON OR '1' IS JSON ARRAY OR '1' IS JSON OBJECT OR '{}' IS JSON SCALAR => false
JSON_ARRAY() || JSON_ARRAY(1, '2') || JSON_ARRAY(JSON_ARRAY(1)) => [][1,"2"][[1]]
JSON_ARRAY(CAST(NULL AS STRING) NULL ON NULL) || JSON_ARRAY(name ABSENT ON NULL) => [null][]
JSON_ARRAY(JSON('{"nested_json": {"value": 42}}')) => [{"nested_json":{"value":42}}]
JSON_OBJECT() || JSON_OBJECT('K1' VALUE 'V1', 'K2' VALUE 'V2') => {}{"K1":"V1","K2":"V2"}
JSON_OBJECT(KEY 'K1' VALUE CAST(NULL AS STRING) NULL ON NULL) => {"K1":null}
JSON_OBJECT(KEY 'K1' VALUE CAST(NULL AS STRING) ABSENT ON NULL) => {}
JSON_OBJECT(KEY 'K1' VALUE JSON_OBJECT(KEY 'K2' VALUE 'V')) => {"K1":{"K2":"V"}}
JSON_STRING(CAST(NULL AS INT)) => NULL
JSON_STRING(1) || JSON_STRING(TRUE) || JSON_STRING('Hello, World!') || JSON_STRING(ARRAY[1, 2]) => 1true"Hello, World!"[1,2]
JSON_EXISTS('{"a": true}', '$.a') AND JSON_EXISTS('{"a": [{ "b": 1 }]}', '$.a[0].b') => true
JSON_EXISTS('{"a": true}', 'strict $.b' TRUE ON ERROR) => true
JSON_EXISTS('{"a": true}', '$.b') OR JSON_EXISTS('{"a": true}', 'strict $.b' FALSE ON ERROR) => false
JSON_QUERY('{ "a": { "b": 1 } }', '$.a') || JSON_QUERY('[1, 2]', '$') => {"b":1}[1,2]
JSON_QUERY(CAST(NULL AS STRING), '$') => NULL
JSON_QUERY('{"a":[{"c":"c1"},{"c":"c2"}]}', 'lax $.a[*].c' RETURNING ARRAY<STRING>) => ["c1", "c2"]
JSON_QUERY('{}', '$' WITH CONDITIONAL ARRAY WRAPPER) => [{}]
JSON_QUERY('[1, 2]', '$' WITH CONDITIONAL ARRAY WRAPPER) => [1,2]
JSON_QUERY('[1, 2]', '$' WITH UNCONDITIONAL ARRAY WRAPPER) => [[1,2]]
JSON_QUERY('1', '$') => NULL
JSON_QUERY('1', '$' WITH CONDITIONAL ARRAY WRAPPER) => [1]
JSON_QUERY('{}', 'lax $.invalid' EMPTY OBJECT ON EMPTY) => {}
JSON_QUERY('{}', 'strict $.invalid' EMPTY ARRAY ON ERROR) => []
JSON_VALUE('{"a": true}', '$.a') => true
NOT JSON_VALUE('{"a": true}', '$.a' RETURNING BOOLEAN) => false
JSON_VALUE('{"a": true}', 'lax $.b' DEFAULT FALSE ON EMPTY) => false
JSON_VALUE('{"a": true}', 'strict $.b' DEFAULT FALSE ON ERROR) => false
JSON_VALUE('{"a.b": [0.998,0.996]}','$.["a.b"][0]' RETURNING DOUBLE) => 0.998
JSON_VALUE('{"contains blank": "right"}', 'strict $.[''contains blank'']' NULL ON EMPTY DEFAULT 'wrong' ON ERROR) => right
JSON_QUOTE('a"/\') => "a\"\/\\"
JSON_UNQUOTE('"a\"\u00e9"') || JSON_UNQUOTE('b') || JSON_UNQUOTE('"\x"') => a"éb"\x"
"#;

const EDGES: &str = r#"
JSON_OBJECT('b': small, 'a"' VALUE '{}', 'b' VALUE x'54657374', 'c' VALUE name) => {"a\"":"{}","b":"VGVzdA==","c":null}
JSON_ARRAY(DATE '2024-02-29', TO_TIMESTAMP_LTZ(1709168523456, 3), 1e30, name) => ["2024-02-29","2024-02-29T01:02:03.456Z",1000000000000000000000000000000]
JSON_VALUE('[115792089237316195423570985008687907853269984665640564039457584007913129639935]', '$[0]' RETURNING DECIMAL) % 1000 => 935
JSON_VALUE('{"a": 1, "a": 2}', '$.a') => 2
JSON_VALUE('{"a": "x"}', '$.a' RETURNING INT DEFAULT small ON ERROR) => 3
JSON_VALUE('{"a": "\u0000"}', '$.a') => NULL
JSON_VALUE('{', 'lax $.a' DEFAULT 'error' ON ERROR DEFAULT 'empty' ON EMPTY) => empty
JSON_VALUE(name, '$.a' ERROR ON ERROR) => NULL
JSON_EXISTS('{', '$' UNKNOWN ON ERROR) => NULL
JSON_QUERY(' {"a": [" \" \\", 1.10], "b": {}} ', '$.*') => [[" \" \\",1.10],{}]
JSON_QUERY('[null, {"a": 1}, 2]', '$' RETURNING ARRAY<STRING>) => ["NULL", "{\"a\":1}", "2"]
name IS NOT JSON AND '1 2' IS NOT JSON AND ' [] ' IS JSON ARRAY => true
(REPEAT('[', 100000) || REPEAT(']', 100000)) IS JSON => true
"#;

#[test]
fn json_functions_give_their_documented_values() {
    let lines = DOCUMENTED.lines().chain(EDGES.lines());
    for (sql, expected) in lines.filter_map(|line| line.split_once(" => ")) {
        assert_eq!(evaluate(sql), Ok(expected.into()), "{sql}");
    }
}

#[test]
fn bad_json_calls_say_what_is_wrong() {
    for (sql, message) in [
        ("JSON_OBJECT('a', 1)", "expected VALUE after the key"),
        ("JSON_OBJECT(name VALUE 1)", "needs a constant STRING"),
        ("JSON_VALUE(name, '$..a')", "this kind of JSON path"),
        ("JSON_VALUE(small, '$')", "needs a STRING"),
        ("JSON_VALUE(name, '$' NULL)", "ON EMPTY or ON ERROR"),
        ("JSON_QUERY(name, '$' RETURNING INT)", "cannot return INT"),
        ("JSON_VALUE(id, '$' ERROR ON ERROR)", "is not JSON"),
        (
            "JSON_VALUE('{}', 'lax $.a' ERROR ON EMPTY)",
            "finds nothing",
        ),
        ("JSON_ARRAY(JSON(id))", "is not JSON"),
    ] {
        assert_fails(evaluate(sql), message);
    }
}

#[test]
fn postgres_reads_the_json_that_a_transform_builds() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let awkward = set("account", "a").with("name", r#"e'"\\ \n é'"#);
    w.subgraph.block(&[awkward]);
    let yaml = "
sources:
  account: {type: subgraph_entity, name: account, subgraphs: [{name: demo}]}
transforms:
  cards:
    primary_key: id
    sql: |
      SELECT id, card, JSON_VALUE(card, '$.name') AS name,
             JSON_VALUE(card, '$.funds[0]' RETURNING DECIMAL) AS balance
      FROM (SELECT id, JSON_OBJECT('name' VALUE name, 'funds' VALUE JSON_ARRAY(balance)) AS card
            FROM account)
sinks:
  out: {type: postgres, from: cards, secret_name: SINK, schema: public, table: cards,
        schema_override: {card: jsonb}}";
    w.tap(yaml).once().succeeds();
    assert_same_query(
        &w.subgraph,
        "select id, jsonb_build_object('name', name, 'funds', array[balance]), name, balance
         from {account} order by id",
        &w.sink,
        "select id, card, name, balance from cards order by id",
    );
}
