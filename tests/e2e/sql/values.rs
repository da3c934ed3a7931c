//! Single values and whole selects with known answers.

use graphtap::model::{RowBuilder, Scalar};
use graphtap::transform::{Compiler, SourceColumns, sources_of};

use super::{columns, compiled, evaluate, output, plan, row_wise, sample, transform};
use crate::support::*;

/// An expression, Flink's answer, which is graphtap's, and Postgres's.
const FLINK_DIFFERS: &str = r"
CONCAT('a', CAST(NULL AS VARCHAR)) => NULL => a
GREATEST(1, CAST(NULL AS INT)) => NULL => 1
LEAST(1, CAST(NULL AS INT)) => NULL => 1
CAST(2.7 AS INT) => 2 => 3
CAST(-2.7 AS BIGINT) => -2 => -3
CAST('2.7' AS INT) => 2 => error
CAST(2.5 AS DECIMAL) => 3 => 2.5
CAST(ROUND(1.5, 3) AS VARCHAR) => 1.5 => 1.500
CAST(TRUE AS VARCHAR) => TRUE => true
CAST(x'6869' AS VARCHAR) => hi => 0110100001101001
CAST(ARRAY['a', CAST(NULL AS VARCHAR)] AS VARCHAR) => [a, NULL] => {a,NULL}
CAST(CAST('2024-02-29 01:02:03' AS TIMESTAMP(3)) AS VARCHAR) => 2024-02-29 01:02:03.000 => 2024-02-29 01:02:03
CAST(CAST('2024-02-29 01:02:03.9' AS TIMESTAMP(0)) AS VARCHAR) => 2024-02-29 01:02:03 => 2024-02-29 01:02:04
SUBSTRING('abcde', -2) => de => abcde
SUBSTRING('abcde', 0, 2) => ab => a
SUBSTRING('abcde', 1, -1) => NULL => error
LEFT('abcde', -1) =>  => abcd
RIGHT('abcde', -1) =>  => bcde
LPAD('ab', 4, '') => NULL => ab
RPAD('ab', -1, 'x') => NULL => 
REPLACE('ab', '', '-') => -a-b- => ab
OVERLAY('ab' PLACING 'x' FROM 5) => ab => abx
REGEXP_REPLACE('aa', 'a', 'b') => bb => ba
REGEXP_REPLACE('a', '(a)', '\1$1') => \1$1 => a$1
CHR(353) => a => š
'a\b' LIKE 'a\_' => true => f
EXTRACT(DOW FROM DATE '2024-03-03') => 1 => 0
EXTRACT(SECOND FROM TIMESTAMP '2024-03-03 00:00:01.5') => 1 => 1.500000
";

/// Functions that Postgres lacks, with Flink's answers.
const FLINK_ONLY: &str = r"
SPLIT_INDEX('a-b', '-', 1) => b
SPLIT_INDEX('a-b', '-', 2) => NULL
SPLIT_INDEX('', '-', 0) => NULL
LOCATE('a', 'banana', 3) => 4
LOCATE('', 'abc', 9) => 1
INSTR('banana', 'n') => 3
OVERLAY('abcde' PLACING 'xy' FROM 2 FOR 1) => axycde
REGEXP_EXTRACT('a1', '[0-9]') => 1
REGEXP_EXTRACT('a1', '([0-9])', 2) => NULL
IS_DIGIT('12') AND IS_ALPHA('ab') AND IS_DECIMAL('-1.5') AND NOT IS_DIGIT('') => true
HEX(255) || HEX(-1) || HEX('hi') => FFFFFFFFFFFFFFFFFF6869
FROM_BASE64(TO_BASE64('hi')) || DECODE(ENCODE('!', 'UTF-8'), 'UTF-8') => hi!
SHA2('', 224) => d14a028c2a3a2bc9476102bb288234c415a2b01f828ea62ac5b3e42f
IFNULL(TRY_CAST('x' AS INT), 5) => 5
CAST('abc' AS VARCHAR(2)) || CAST('a' AS CHAR(2)) || '.' => aba .
CAST('Yes' AS BOOLEAN) AND CAST(2 AS BOOLEAN) => true
CAST(CAST(1.005 AS DECIMAL(10, 2)) AS STRING) => 1.01
7 / 2 => 3
-7 % 2 => -1
CAST(TO_TIMESTAMP_LTZ(1709168523, 0) AS STRING) => 2024-02-29 01:02:03.000
CAST(TO_TIMESTAMP_LTZ(1709168523456, 3) AS STRING) => 2024-02-29 01:02:03.456
TO_TIMESTAMP_LTZ(253402300800, 0) => NULL
FROM_UNIXTIME(1709168523, 'EEE d MMM yy ''at'' h:mm a') => Thu 29 Feb 24 at 1:02 AM
DATE_FORMAT(FROM_UNIXTIME(1709168523), 'yyyyMMdd') => 20240229
UNIX_TIMESTAMP('2024-02-29 01:02:03') => 1709168523
UNIX_TIMESTAMP('2024-02-29T03:02:03+02:00', 'yyyy-MM-dd''T''HH:mm:ssXXX') => 1709168523
UNIX_TIMESTAMP('soon') => -9223372036854775808
CAST(TO_TIMESTAMP('29.02.2024 13', 'dd.MM.yyyy HH') AS STRING) => 2024-02-29 13:00:00.000
CAST(TO_DATE('2024-02-29') + INTERVAL '1' YEAR AS STRING) => 2025-02-28
CAST(DATE '2024-02-28' + 2 * INTERVAL '1' DAY AS STRING) => 2024-03-01
TO_DATE('2023-02-29') => NULL
CAST(FLOOR(DATE '2024-02-29' TO WEEK) AS STRING) => 2024-02-25
CAST(CEIL(TIMESTAMP '2024-02-29 01:02:03' TO HOUR) AS STRING) => 2024-02-29 02:00:00
TIMESTAMPDIFF(MONTH, DATE '2024-01-31', DATE '2024-03-30') => 1
TIMESTAMPDIFF(YEAR, DATE '2024-01-31', DATE '2021-02-01') => -2
DAYOFWEEK(DATE '1994-09-27') => 3
CAST(CAST('2024-02-29' AS TIMESTAMP(0) WITH LOCAL TIME ZONE) AS STRING) => 2024-02-29 00:00:00
CAST(ARRAY_REVERSE(ARRAY_DISTINCT(ARRAY[3, 1, 3, 2])) AS STRING) => [2, 1, 3]
CAST(ARRAY_SLICE(ARRAY[1, 2, 3, 4], -3, -2) AS STRING) => [2, 3]
CAST(ARRAY_SLICE(ARRAY[1, 2, 3, 4], -9, -7) AS STRING) => []
ARRAY_JOIN(CAST(ARRAY[1, NULL] AS ARRAY<STRING>), '+', '?') => 1+?
ARRAY_POSITION(ARRAY[5, 6], 6) + ARRAY_MAX(ARRAY[1, 9]) + ARRAY_MIN(ARRAY[1, 9]) + ELEMENT(ARRAY[8]) => 20
";

/// Where Flink would lose digits or refuse, and graphtap does neither.
const BEYOND_FLINK: &str = "
2147483647 + 1 => 2147483648
9223372036854775807 * 2 / 4 => 4611686018427387903
115792089237316195423570985008687907853269984665640564039457584007913129639935 / 1e18 => 115792089237316195423570985008687907853269984665640564039457.584007913129639935
115792089237316195423570985008687907853269984665640564039457584007913129639935 / POWER(10, 18) * 1e18 => 115792089237316195423570985008687907853269984665640564039457584007913129639935
(POWER(7, 500) / 1e18) * 1e18 = POWER(7, 500) => true
2.0 / 3 => 0.6666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666666667
CAST('0.1' AS DOUBLE) + CAST(0.2 AS FLOAT) => 0.3
CAST(1e40 AS DECIMAL(78, 0)) + 1 => 10000000000000000000000000000000000000001
LOG10(1e18) + LOG2(0.125) + SQRT(16) + LN(1) + POWER(4, 0.5) => 21
HEX(18446744073709551616) => 10000000000000000
CONCAT('n', 1, '-', x'0a') => n1-0x0a
x'0a' = '0x0A' AND 10 = '10' AND DATE '2024-01-01' < '2024-01-01 00:00:01' => true
UNHEX('0xabc') => 0x0abc
CAST(ARRAY_APPEND(ARRAY_PREPEND(ARRAY[2], 1), 2.5) AS STRING) => [1, 2, 2.5]
ENDSWITH('ab', 'b') => true
CASE WHEN small = 3 THEN 1 ELSE 1 / 0 END => 1
small = 3 OR 1 / (small - 3) > 0 => true
";

fn cases(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table
        .lines()
        .skip(1)
        .map(|line| line.split(" =>").map(str::trim).collect())
}

#[test]
fn flink_wins_where_postgres_differs() {
    let postgres = Postgres::start();
    let db = postgres.database("oracle");
    for case in cases(FLINK_DIFFERS) {
        assert_eq!(evaluate(case[0]), Ok(case[1].into()), "{}", case[0]);
        let answer = db.try_rows(&format!("select {}", case[0]));
        let answer = answer.map_or("error".into(), |mut rows| rows[0].remove(0).unwrap());
        assert_eq!(answer, case[2], "{} in Postgres", case[0]);
    }
}

#[test]
fn functions_give_their_documented_values() {
    for case in cases(FLINK_ONLY).chain(cases(BEYOND_FLINK)) {
        assert_eq!(evaluate(case[0]), Ok(case[1].into()), "{}", case[0]);
    }
}

fn names(sql: &str) -> String {
    let columns = transform(sql, "_gs_gid").unwrap().shape.columns;
    columns
        .into_iter()
        .map(|column| column.name)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn columns_are_named_as_in_flink() {
    assert_eq!(
        names("select id AS userId, name `the Name`, s.small, 1, name as userId from t s;"),
        "userId the Name small EXPR$3 userId0 _gs_gid"
    );
    assert_eq!(
        names("SELECT 'x' AS c, q.*, 1 AS n FROM (SELECT _gs_gid, id, vid FROM t) q"),
        "c id vid n _gs_gid"
    );
    assert_eq!(
        names("SELECT swap.id, dex.swap.name, swap.tags[1] AS tag FROM dex.swap"),
        "id name tag _gs_gid"
    );
    assert_eq!(
        names("-- a comment\r\nSELECT /* more */ timestamp, long\r\nFROM `dex.swap`"),
        "timestamp long _gs_gid"
    );
}

#[test]
fn selects_read_subqueries_with_queries_and_transforms() {
    let plan = plan(&[
        (
            "out",
            "WITH t AS (SELECT * FROM inner_one), unused AS (SELECT * FROM other) SELECT twice + 1 AS n, id FROM t WHERE 6 / twice = 1",
            "id",
        ),
        (
            "inner_one",
            "SELECT id, twice FROM (SELECT *, small * 2 AS twice FROM t) WHERE twice <> 0",
            "id",
        ),
    ]);
    let stream = compiled(&plan).unwrap();
    assert_eq!(sources_of(&plan, "out"), Ok(vec![0]));
    assert_eq!(stream.branches[0].transform.matches(&sample()), Ok(true));
    assert_eq!(output(&stream, &sample()).unwrap(), ["7", "a"]);
}

#[test]
fn a_union_widens_its_columns_and_has_a_branch_for_each_arm() {
    let sql = "SELECT id, small AS n, NULL AS note FROM t UNION ALL (SELECT id, price, name FROM other UNION ALL SELECT id, 1, '' FROM t)";
    let stream = transform(sql, "id").unwrap();
    assert_eq!(
        stream
            .branches
            .iter()
            .map(|branch| branch.source)
            .collect::<Vec<_>>(),
        [0, 2, 0]
    );
    assert_eq!(stream.shape.columns[1].ty.scalar, Scalar::BigDecimal);
    assert_eq!(output(&stream, &sample()).unwrap(), ["a", "3", "NULL"]);
}

#[test]
fn untouched_columns_are_never_read() {
    let mut junk = RowBuilder::default();
    columns(Scalar::Text)
        .iter()
        .for_each(|_| junk.push(Some(b"\xff")));
    let stream = transform("SELECT 1 AS one, * FROM t", "id").unwrap();
    let mut out = RowBuilder::default();
    stream.branches[0]
        .transform
        .project(&junk.finish(), &mut out)
        .unwrap();
    assert!(out.fields().skip(1).all(|field| field == Some(b"\xff")));

    let filtered = transform("SELECT * FROM (SELECT * FROM t) WHERE small > 1", "vid").unwrap();
    assert!(!filtered.branches[0].transform.projects());
    assert_eq!((filtered.history, filtered.range_column), (true, Some(1)));
}

#[test]
fn volatile_columns_are_listed_and_have_one_value_for_a_row() {
    let sql = "SELECT id, u, u AS again, CURRENT_TIMESTAMP AS seen, RAND() < 1 AS chance, small FROM (SELECT *, UUID() AS u FROM t)";
    let stream = transform(sql, "id").unwrap();
    assert_eq!(stream.volatile, [1, 2, 3, 4]);
    let [first, second] = [(); 2].map(|()| output(&stream, &sample()).unwrap());
    assert_eq!(first[1], first[2]);
    assert_ne!(first[1], second[1]);
}

#[test]
fn a_fingerprint_changes_only_with_the_meaning() {
    let print = |sql, key| {
        transform(sql, key).unwrap().branches[0]
            .transform
            .fingerprint()
    };
    let base = print("SELECT *, small + 1 AS n FROM t WHERE flag", "id");
    assert_eq!(
        base,
        print(
            "select  *, (o.small+1) as n\nfrom other o where flag -- why",
            "id"
        )
    );
    assert_ne!(
        base,
        print("SELECT *, small + 1 AS n FROM t WHERE flag", "vid")
    );
    assert_ne!(
        base,
        print("SELECT *, small + 2 AS n FROM t WHERE flag", "id")
    );
    assert_ne!(
        base,
        print("SELECT *, small + 1 AS m FROM t WHERE flag", "id")
    );
    assert_ne!(base, print("SELECT *, small + 1 AS n FROM t", "id"));

    let mut plan = plan(&[("out", "SELECT *, small + 1 AS n FROM t WHERE flag", "id")]);
    let mut wider = columns(Scalar::Text);
    wider.insert(3, graphtap::model::Column::new("new", wider[0].ty));
    let (columns, required) = (wider, Vec::new());
    let source = SourceColumns { columns, required };
    let widened = row_wise(Compiler::new(&plan).compile("out", &|_| Ok(source.clone()))).unwrap();
    assert_eq!(base, widened.branches[0].transform.fingerprint());
    plan.sources[0].filter = Some("small > 0".into());
    assert_ne!(
        base,
        compiled(&plan).unwrap().branches[0].transform.fingerprint()
    );
}
