//! Bad SQL, bad values, and the limits.

use std::collections::BTreeSet;

use graphtap::model::ErrorKind;
use graphtap::transform::check_offline;

use super::{assert_fails, compiled, evaluate, output, plan, sample, transform};

/// Each line is SQL with `^` where the caret belongs, and a part of the message.
const FOUND_OFFLINE: &str = "
SELECT * FROM t LEFT JOIN ^other ON t.id < other.id => no equality
SELECT * FROM t, ^other => no equality
SELECT * FROM t NATURAL JOIN ^other => this kind of JOIN
SELECT * FROM t JOIN other FOR ^SYSTEM_TIME AS OF t.timestamp ON t.id = other.id => the latest state
SELECT name, COUNT(*) FROM t GROUP BY ^ROLLUP (name) => ROLLUP is not supported
SELECT ^COUNT(DISTINCT *) FROM t => this way of calling COUNT
SELECT AVG(^AVG(amount)) FROM t => cannot hold another
SELECT * FROM t ORDER BY id LIMIT 5 ^FETCH FIRST 2 ROWS ONLY => this kind of FETCH
SELECT * FROM t a CROSS JOIN t b RIGHT JOIN ^t c ON c.id = a.id WHERE a.id = b.id => cannot follow
SELECT ^STDDEV_POP(amount) FROM t => the aggregate STDDEV_POP
SELECT SUM(amount) ^OVER (PARTITION BY id ORDER BY vid) FROM t => SUM with OVER
SELECT RANK() ^OVER (ORDER BY vid) FROM t => use ROW_NUMBER
SELECT ^ROW_NUMBER() OVER (PARTITION BY id) FROM t => ORDER BY b
SELECT * FROM TABLE(^TUMBLE(TABLE t, DESCRIPTOR(ts), INTERVAL '1' DAY)) => a window (TUMBLE)
SELECT ^DISTINCT ON (id) id FROM t => DISTINCT ON is not supported
SELECT * FROM t ^ORDER BY id => ORDER BY without LIMIT
SELECT * FROM t ^LIMIT 5 => LIMIT without ORDER BY
SELECT * FROM t ^OFFSET 5 => OFFSET without ORDER BY
SELECT * FROM t ^FETCH FIRST 5 ROWS ONLY => FETCH without ORDER BY
SELECT * FROM t ORDER BY id LIMIT ^100001 => up to 100000
SELECT * FROM t ^EXCEPT SELECT * FROM other => EXCEPT is not supported
SELECT ^UNNEST(tags) FROM t => CROSS JOIN UNNEST(array)
SELECT * FROM t LEFT ^JOIN UNNEST(tags) AS u (tag) ON TRUE => CROSS JOIN UNNEST(array)
SELECT * FROM t CROSS JOIN ^other => no equality
SELECT * FROM t, ^UNNEST(tags) WITH ORDINALITY AS u (tag) => needs two names
SELECT * FROM t, ^UNNEST(tags, amounts) AS u (tag) => takes one array
^WITH RECURSIVE r AS (SELECT * FROM r) SELECT * FROM r => WITH RECURSIVE
SELECT * FROM t WHERE id = (^SELECT MAX(id) FROM other) => this kind of subquery
SELECT ^small & 1 FROM t => the operator &
SELECT ^lowr(name) FROM t => `LOWER`
SELECT CAST(name ^AS JSONB) FROM t => the type JSONB
SELECT * FROM ^dex.swaps => `dex.swap`
SELECT * FROM ^out => a cycle
^SELECT 1 => has no FROM
SELECT id, ^, name FROM t => expected an expression
SELECT id, ^FROM t => a comma
SELECT id, CASE WHEN flag THEN 1 ^FROM t => expected END
SELECT * FROM t WHERE^ => expected an expression
SELECT ^'unclosed FROM t => Unterminated string
SELECT * FROM t^; SELECT 2 => expected the end
SELECT * FROM my^-source => backticks
^DROP TABLE t => expected SELECT
^ => expected SELECT
";

const FOUND_WITH_COLUMNS: &str = "
SELECT id, ^amont FROM t => the nearest names are `amount`
SELECT id, ^Name FROM t => there is no column `Name`
SELECT ^x.id FROM t => does not read from `x`
SELECT id, '日本', 1 + ^name FROM t => + needs a number here, but this is STRING
SELECT id, LOWER(^owner) FROM t => HEX(bytes)
SELECT id, ^LOWER(name, name) FROM t => LOWER takes 1 argument, not 2
SELECT id FROM t WHERE amount > ^name => needs DECIMAL
SELECT id FROM t WHERE owner = ^'abc' => needs BYTES
SELECT id FROM t WHERE ^amount => a filter needs a BOOLEAN
SELECT id, CASE WHEN flag THEN 1 ELSE ^tags END FROM t => this is ARRAY<STRING>
SELECT id, CAST(^amount AS TIMESTAMP) FROM t => TO_TIMESTAMP_LTZ
SELECT id, REGEXP(name, ^'(') FROM t => unclosed group
SELECT id, DATE_FORMAT(timestamp, ^'YYYY') FROM t => `YYYY` is not supported
SELECT id FROM t WHERE timestamp > ^NOW() - INTERVAL '1' DAY => the clock
SELECT id FROM (SELECT id, RAND() AS r FROM t) WHERE ^r < 0.5 => chance
SELECT id, ^name AS _gs_gid FROM t => writes the column `_gs_gid` itself
SELECT id FROM t UNION ALL ^SELECT id, vid FROM t => has 2 columns
SELECT id, small FROM t UNION ALL SELECT id, ^name FROM t => column `small` is STRING here
SELECT * FROM t, UNNEST(^name) AS u (tag) => UNNEST needs an ARRAY
SELECT * FROM t, UNNEST(tags) AS u (^name) => already a column `name`
SELECT ^t.tag FROM t, UNNEST(tags) AS u (tag) => there is no column `tag`
SELECT * FROM t, UNNEST(ARRAY[^RAND()]) AS u (r) => chance
SELECT ^id FROM t a JOIN other b ON a.name = b.name => as in a.id
SELECT * FROM t JOIN ^t ON t.id = t.id => used twice
SELECT * FROM t a JOIN ^other b ON a.id = a.name AND a.small < b.small => no equality
SELECT * FROM t a JOIN other b ON a.small = ^b.name => needs INT
SELECT * FROM t a WHERE EXISTS (^SELECT 1 FROM other b WHERE b.small > a.small) => no equality
SELECT * FROM t WHERE ^id IN (SELECT id, name FROM other) => one column
SELECT ^id, COUNT(*) FROM t GROUP BY name => add it to GROUP BY
SELECT id FROM t WHERE ^SUM(amount) > 0 => in HAVING
SELECT _gs_gid, id, small FROM t ORDER BY ^2 LIMIT 1 => the column's name
SELECT DISTINCT ^_gs_gid, id FROM t => leave it out
SELECT SUM(^name) FROM t => needs a number
SELECT id, ^ROW_NUMBER() OVER (ORDER BY vid) FROM t => WHERE n <= 10
SELECT id, MAX(^NOW()) FROM t GROUP BY id => the clock
SELECT id, ^_gs_gid AS g FROM t GROUP BY id => no `_gs_gid`
SELECT id, ^1e200000 FROM t => 131072 digits
";

#[test]
fn bad_sql_is_pointed_at() {
    for (table, offline) in [(FOUND_OFFLINE, true), (FOUND_WITH_COLUMNS, false)] {
        for (marked, message) in table.lines().filter_map(|line| line.split_once(" => ")) {
            let plan = plan(&[("out", &marked.replace('^', ""), "id")]);
            let error = compiled(&plan).expect_err(marked);
            let column = marked.chars().position(|c| c == '^').unwrap() + 1;
            assert_fails::<()>(Err(error.clone()), message);
            assert_fails::<()>(
                Err(error.clone()),
                &format!("transform `out`, line 1, column {column}:"),
            );
            assert_eq!(error.kind, ErrorKind::Invalid);
            assert_eq!(
                check_offline(&plan),
                Vec::from_iter(offline.then_some(error))
            );
        }
    }
}

#[test]
fn an_error_shows_its_line_and_a_caret() {
    let mut plan = plan(&[("out", "SELECT * FROM t", "id")]);
    plan.sources[0].filter = Some("flag\r\n\tAND '\u{1b}' = nam\r\n".into());
    assert_eq!(
        compiled(&plan).unwrap_err().message,
        "the filter of source `t`, line 2, column 12: there is no column `nam`\n     \
         AND '\\u{1b}' = nam\n                    ^"
    );
}

#[test]
fn a_bad_value_is_an_error_unless_the_cast_is_tried() {
    for (cast, message) in [
        (
            "CAST(small * 1000000000 AS INT)",
            "`3000000000` cannot be cast to INT",
        ),
        ("CAST(small * 43 AS TINYINT)", "`129` cannot be cast"),
        (
            "CAST(small * 33.332 AS DECIMAL(4, 2))",
            "`99.996` cannot be cast to DECIMAL(4, 2)",
        ),
        ("CAST(id AS DOUBLE)", "`a` cannot be cast"),
        ("CAST(id AS BOOLEAN)", "TRY_CAST"),
        ("CAST('2023-02-29' AS DATE)", "cannot be cast to DATE"),
        ("CAST('1e2000000000' AS DOUBLE)", "cannot be cast"),
        ("CAST(x'ff' AS STRING)", "not UTF-8"),
    ] {
        assert_fails(evaluate(cast), message);
        assert_eq!(evaluate(&format!("TRY_{cast}")), Ok("NULL".into()));
    }
    for (expression, message) in [
        ("1 / (small - 3)", "line 1, column 12: division by zero"),
        ("1.5 % (small - 3)", "division by zero"),
        ("SQRT(-small)", "negative"),
        ("LN(0)", "not positive"),
        ("CHR(0)", "zero byte"),
        ("FROM_UNIXTIME(1e30)", "outside the years"),
        (
            "TIMESTAMPADD(YEAR, 1e30, DATE '2024-01-01')",
            "outside the years",
        ),
        ("POWER(small, 9000000000000000000)", "131072 digits"),
        ("POWER(0.5, 9000000000000000000)", "131072 digits"),
        ("EXP(1e9)", "131072 digits"),
        ("REPEAT('ab', 1e30)", "16 MiB"),
        ("LPAD('a', 2000000000, 'b')", "16 MiB"),
    ] {
        assert_fails(evaluate(expression), message);
    }
}

fn nested(before: &str, core: &str, after: &str, depth: usize) -> String {
    format!("{}{core}{}", before.repeat(depth), after.repeat(depth))
}

/// `steps` WITH queries, each of which applies `select` to the one before.
fn chained(first: &str, select: &str, steps: usize) -> String {
    let step = |n| {
        format!(
            ", s{} AS ({})",
            n + 1,
            select.replace('#', &format!("s{n}"))
        )
    };
    format!(
        "WITH s0 AS ({first}){} SELECT * FROM s{steps}",
        (0..steps).map(step).collect::<String>()
    )
}

#[test]
fn what_is_within_the_limits_takes_no_exponential_time_and_fits_the_stack() {
    let list = (0..20_000)
        .map(|n| n.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    for (expression, value) in [
        (nested("", "small", " + 1", 199), "202"),
        (
            nested("", "flag", " OR small = 4", 20_000) + " OR TRUE",
            "true",
        ),
        (format!("small IN ({list})"), "true"),
        (nested("CAST(", "small", " AS SMALLINT)", 64), "3"),
        (
            nested("(", "(small > 0)", " BETWEEN TRUE AND TRUE)", 63),
            "true",
        ),
        (
            nested(
                "CASE ",
                "small",
                " WHEN 1 THEN 1 WHEN 2 THEN 2 WHEN 3 THEN 3 END",
                90,
            ),
            "3",
        ),
        (
            format!("REPEAT(id, 5000) LIKE '{}b'", "%a".repeat(100)),
            "false",
        ),
    ] {
        assert_eq!(evaluate(&expression), Ok(value.into()), "{expression:.100}");
    }
    let doubled = chained(
        "SELECT id, small AS n FROM t",
        "SELECT id, n + n AS n FROM # WHERE n > 0",
        62,
    );
    let stream = transform(&doubled, "id").unwrap();
    assert_eq!(stream.branches[0].transform.matches(&sample()), Ok(true));
    assert_eq!(
        output(&stream, &sample()).unwrap()[1],
        (3u128 << 62).to_string()
    );
}

#[test]
fn what_is_past_the_limits_is_refused() {
    for (expression, message) in [
        (nested("(", "1", ")", 10_000), "more than 64 deep"),
        (nested("", "small", " + 1", 45_000), "more than 200 deep"),
        (nested("", "flag", " IS NULL", 45_000), "more than 200 deep"),
        (nested("NOT ", "flag", "", 10_000), "more than 200 deep"),
        (
            nested("CASE WHEN flag THEN ", "1", " END", 10_000),
            "more than 200 deep",
        ),
        (nested("CAST(", "1 +", " AS INT)", 64), "expected"),
        (nested("", "1", " + 1", 60_000), "more than 100000 words"),
    ] {
        assert_fails(evaluate(&expression), message);
    }
    let first = "SELECT id, small AS n, id AS s FROM t";
    for (select, steps, message) in [
        ("SELECT * FROM #", 1000, "more than 64 selects"),
        (
            "SELECT * FROM # UNION ALL SELECT * FROM #",
            40,
            "more than 256 selects",
        ),
        ("SELECT *, * FROM #", 40, "1600 columns"),
        (
            "SELECT id, n + 1 + 1 + 1 + 1 + 1 AS n FROM #",
            60,
            "more than 200 deep",
        ),
        ("SELECT id, s || s AS s FROM #", 60, "16 MiB"),
        ("SELECT id, n * n AS n FROM #", 60, "131072 digits"),
    ] {
        let stream = transform(&chained(first, select, steps), "id");
        assert_fails(
            stream.and_then(|stream| output(&stream, &sample())),
            message,
        );
    }
    let sql: Vec<(String, String)> = (0..1000)
        .map(|n| (format!("s{n}"), format!("SELECT * FROM s{}", n + 1)))
        .collect();
    let mut transforms = vec![
        ("out", "SELECT * FROM s0", "id"),
        ("s1000", "SELECT * FROM t", "id"),
    ];
    transforms.extend(
        sql.iter()
            .map(|(name, sql)| (name.as_str(), sql.as_str(), "id")),
    );
    assert_fails(compiled(&plan(&transforms)), "more than 64 transforms");
}

#[test]
fn no_documented_function_panics_on_awkward_arguments() {
    const ARGUMENTS: &str = "NULL; 0; -1; 3; -9223372036854775808; 9223372036854775807; -1e40; 0.5; ''; 'é%'; \
        'yyyy'; x'ff'; ARRAY[NULL]; ARRAY[2, NULL]; tags; name; id; small; TRUE; DATE '9999-12-31'; DATE '0000-01-01'; MONTH";
    let arguments: Vec<&str> = ARGUMENTS.split("; ").collect();
    let (_, reference) = include_str!("../../../docs/sql.md")
        .split_once("## Operators and functions")
        .unwrap();
    let words = reference.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: BTreeSet<&str> = words
        .filter(|word| word.len() > 1 && *word == word.to_uppercase())
        .collect();
    let mut rng = fastrand::Rng::with_seed(0);
    let mut answered = BTreeSet::new();
    let unknown = |name: &str| {
        evaluate(&format!("{name}()")).is_err_and(|error| error.message.contains("no function"))
    };
    for name in names.into_iter().filter(|name| !unknown(name)) {
        for _ in 0..60 {
            let chosen = (0..rng.usize(..4)).map(|_| *rng.choice(&arguments).unwrap());
            let call = format!("{name}({})", chosen.collect::<Vec<_>>().join(", "));
            match evaluate(&call) {
                Ok(_) => _ = answered.insert(name),
                Err(error) => assert!(error.message.contains("line 1, column"), "{call}: {error}"),
            }
        }
    }
    assert!(answered.len() > 60, "only {answered:?} gave a value");
}
