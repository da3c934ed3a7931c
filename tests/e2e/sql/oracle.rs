//! Random expressions over awkward values, worked out by graphtap and by Postgres.

use std::io::Read;

use fastrand::Rng;
use graphtap::model::{Fields, Row};

use super::{output, spelled, transform};
use crate::support::*;

const EXPRESSIONS: u64 = 2500;
const ROWS: usize = 48;

/// A letter for each type: Boolean, Integer (which divides as one), Number, String, bYtes, Time,
/// Array of numbers, List of strings, and K for a small count.
///
/// A rule is `result and argument types: graphtap's SQL`, then after ` ~ ` Postgres's, where that
/// is spelled otherwise. No rule can fail, since Postgres would fail the whole query.
const RULES: &str = r"
B: flag
B: TRUE
B: CAST(NULL AS BOOLEAN)
BBB: $1 AND $2
BBB: $1 OR $2
BBBB: $1 OR NOT $2 AND $3
BB: $1 IS TRUE
BB: $1 IS NOT FALSE
BB: $1 IS UNKNOWN
BBB: $1 = $2
BNN: $1 = $2
BNN: $1 < $2
BNI: $1 >= $2
BIN: $1 <> $2
BII: $1 <= $2
BSS: $1 > $2
BSS: NOT $1 = $2
BYY: $1 < $2
BTT: $1 <= $2
BAA: $1 < $2
BN: $1 IS NULL
BL: $1 IS NOT NULL
BNNB: $1 IS DISTINCT FROM $2 AND $3
BSSB: $1 IS NOT DISTINCT FROM $2 OR $3
BNINB: $1 BETWEEN $2 AND $3 AND $4
BSSS: $1 NOT BETWEEN $2 AND $3
BN: $1 IN (10000, -1, 0.5, 0, 1.50, 9223372036854775808)
BIIN: $1 NOT IN (1, $2, $3)
BS: $1 IN ('a', NULL, '')
BSS: $1 LIKE $2 ~ $1 LIKE $2 ESCAPE ''
BS: $1 NOT LIKE '%a_%'
BS: $1 LIKE '%!%%' ESCAPE '!'
BS: $1 ILIKE 'A%'
BS: REGEXP($1, '^[a-c]+|[0-9]') ~ $1 ~ '^[a-c]+|[0-9]'
BSS: STARTSWITH($1, $2) ~ starts_with($1, $2)
BAN: ARRAY_CONTAINS($1, $2) ~ array_position($1, $2) IS NOT NULL OR (NULL AND $1 IS NULL)
I: small ~ small::numeric
I: long ~ long::numeric
I: -2147483648 ~ -2147483648::numeric
I: 9223372036854775807 ~ 9223372036854775807::numeric
IK: $1 ~ $1::numeric
III: $1 + $2
IIII: $1 - $2 * $3
III: $1 / NULLIF($2, 0) ~ div($1, NULLIF($2, 0))
III: $1 % NULLIF($2, 0)
II: -$1
II: ABS($1)
IN: SIGN($1)
IN: TRY_CAST($1 AS INT) ~ CASE WHEN trunc($1) BETWEEN -2147483648 AND 2147483647 THEN trunc($1) END
IN: TRY_CAST($1 AS BIGINT) ~ CASE WHEN trunc($1) BETWEEN -9223372036854775808 AND 9223372036854775807 THEN trunc($1) END
IB: CAST($1 AS INT) ~ $1::int::numeric
IS: CHAR_LENGTH($1) ~ char_length($1)::numeric
IS: ASCII($1) ~ ascii($1)::numeric
IY: OCTET_LENGTH($1) ~ octet_length($1)::numeric
ISS: POSITION($1 IN $2) ~ position($1 IN $2)::numeric
IL: CARDINALITY($1) ~ cardinality($1)::numeric
IT: EXTRACT(YEAR FROM $1)
IT: EXTRACT(WEEK FROM $1)
IT: EXTRACT(DOY FROM $1)
IT: QUARTER($1) ~ extract(quarter FROM $1)
IT: HOUR($1) ~ extract(hour FROM $1)
IT: EXTRACT(EPOCH FROM $1) ~ floor(extract(epoch FROM $1))
ITT: TIMESTAMPDIFF(MINUTE, $1, $2) ~ div(extract(epoch FROM $2) - extract(epoch FROM $1), 60)
IIII: CASE $1 WHEN 0 THEN $2 WHEN $3 THEN 1 END
N: amount
N: price
N: 0.50
N: 1e18
N: -0.00001
NNN: $1 + $2
NNI: $1 - $2
NNN: $1 * $2
NINN: $1 + $2 * $3
NNN: $1 / NULLIF($2, 0) ~ quotient($1, NULLIF($2, 0))
NNI: $1 / NULLIF($2, 0) ~ quotient($1, NULLIF($2, 0))
NNN: MOD($1, NULLIF($2, 0))
NN: -$1
NN: ABS($1)
NN: FLOOR($1)
NN: CEIL($1)
NN: ROUND($1)
NNK: ROUND($1, $2 - 2) ~ round($1, CASE WHEN $2 - 2 > scale($1) THEN scale($1) ELSE $2 - 2 END)
NNK: TRUNCATE($1, $2 - 2) ~ trunc($1, CASE WHEN $2 - 2 > scale($1) THEN scale($1) ELSE $2 - 2 END)
NN: POWER(FLOOR($1), 2) ~ floor($1) * floor($1)
NN: TRY_CAST($1 AS DECIMAL(12, 3)) ~ CASE WHEN abs(round($1, 3)) < 1e9 THEN round($1, 3) END
NS: TRY_CAST($1 AS DOUBLE) ~ CASE WHEN $1 ~ '^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]{1,2})? *$' THEN $1 END::numeric
NNN: COALESCE($1, $2)
NNN: NULLIF($1, $2)
NBNI: CASE WHEN $1 THEN $2 ELSE $3 END
NNN: GREATEST($1, $2) ~ CASE WHEN $2 > $1 THEN $2 WHEN $2 <= $1 THEN $1 END
NAK: $1[$2]
S: name
S: 'a'
S: ''
S: '%b_'
S: CAST(NULL AS STRING) ~ NULL::text
SSS: $1 || $2
SSSS: CONCAT($1, $2, $3) ~ $1 || $2 || $3
SSSS: CONCAT_WS($1, $2, $3)
SS: LOWER($1)
SS: UPPER($1)
SS: INITCAP($1)
SS: REVERSE($1)
SS: TRIM($1)
SSS: TRIM(LEADING $2 FROM $1)
SSS: RTRIM($1, $2)
SSKK: SUBSTRING($1 FROM $2 + 1 FOR $3)
SSK: SUBSTR($1, $2 + 1)
SSK: LEFT($1, $2)
SSK: RIGHT($1, $2)
SSK: REPEAT($1, $2)
SSKS: LPAD($1, $2, $3 || '.')
SSKS: RPAD($1, $2, '.' || $3)
SSSS: REPLACE($1, NULLIF($2, ''), $3)
SS: REGEXP_REPLACE($1, '[ab]+', '-') ~ regexp_replace($1, '[ab]+', '-', 'g')
SS: REGEXP_EXTRACT($1, 'a(.)', 1) ~ (regexp_match($1, 'a(.)'))[1]
SSK: SPLIT_INDEX($1, 'b', $2) ~ (string_to_array($1, 'b'))[$2 + 1]
SS: MD5($1)
SY: SHA256($1) ~ encode(sha256($1), 'hex')
SY: HEX($1) ~ upper(encode($1, 'hex'))
SY: TO_BASE64($1) ~ replace(encode($1, 'base64'), chr(10), '')
SN: CAST($1 AS STRING) ~ $1::text
SI: CAST($1 AS STRING) ~ $1::text
SSI: $1 || $2
ST: DATE_FORMAT($1, 'yyyy/MM/dd HH:mm:ss.SSS') ~ to_char($1, 'YYYY/MM/DD HH24:MI:SS.MS')
ST: CAST(CAST($1 AS DATE) AS STRING) ~ $1::date::text
S: FROM_UNIXTIME(small) ~ to_char(to_timestamp(small), 'YYYY-MM-DD HH24:MI:SS')
SLK: $1[$2]
SLS: ARRAY_JOIN($1, $2) ~ array_to_string($1, $2)
SBSS: IF($1, $2, $3) ~ CASE WHEN $1 THEN $2 ELSE $3 END
Y: owner
Y: x'00ff' ~ '\x00ff'::bytea
YYY: $1 || $2
YS: CAST($1 AS BYTES) ~ convert_to($1, 'UTF8')
YY: UNHEX(HEX($1)) ~ $1
T: `timestamp` ~ timestamp
T: TIMESTAMP '2024-01-31 23:59:59.5' ~ timestamptz '2024-01-31 23:59:59.5'
T: TO_TIMESTAMP_LTZ(small, 0) ~ to_timestamp(small)
TT: $1 + INTERVAL '13' MONTH
TT: $1 - INTERVAL '90' MINUTE
TTK: TIMESTAMPADD(MONTH, -$2, $1) ~ $1 - $2 * interval '1 month'
TT: FLOOR($1 TO HOUR) ~ date_trunc('hour', $1)
TT: FLOOR($1 TO QUARTER) ~ date_trunc('quarter', $1)
TT: CAST($1 AS DATE) ~ date_trunc('day', $1)
TT: CAST(CAST($1 AS STRING) AS TIMESTAMP) ~ $1
A: amounts
ANI: ARRAY[$1, $2]
AAN: ARRAY_REMOVE($1, $2)
L: tags
LSS: ARRAY[$1, $2]
LS: SPLIT(NULLIF($1, ''), 'a') ~ string_to_array(NULLIF($1, ''), 'a')
LLL: ARRAY_CONCAT($1, $2) ~ CASE WHEN $1 IS NOT NULL AND $2 IS NOT NULL THEN $1 || $2 END
LLKK: ARRAY_SLICE($1, $2 + 1, $3 + 1) ~ $1[$2 + 1:$3 + 1]
K: 0
K: 1
K: 2
K: 5
K: ABS(MOD(small, 7))
";

/// The division of `docs/sql.md`, by other means.
const QUOTIENT: &str = "
create function quotient(a numeric, b numeric) returns numeric language sql immutable as $$
  select trim_scale(round(
    cut * 1e-1000,
    greatest(100, length(ltrim(replace(abs(a)::text, '.', ''), '0'))) + 1000 - length(abs(cut)::text)))
  from div(a * 1e1000, b) as cut
$$";

const UINT256: &str =
    "115792089237316195423570985008687907853269984665640564039457584007913129639935";

/// The values of each field, in the order of `super::columns`.
const FIELDS: &[(&str, &[&str])] = &[
    ("flag boolean", &["true", "false"]),
    (
        "small integer",
        &["0", "1", "-1", "3", "10000", "2147483647", "-2147483648"],
    ),
    (
        "long bigint",
        &[
            "0",
            "-1",
            "7",
            "100000000",
            "9223372036854775807",
            "-9223372036854775808",
        ],
    ),
    (
        "amount numeric",
        &[
            "0",
            "1",
            "-1",
            "9999",
            "10000",
            "1000000000000000000",
            "9223372036854775808",
            UINT256,
            "-340282366920938463463374607431768211456",
        ],
    ),
    (
        "price numeric",
        &[
            "0.00",
            "0.5",
            "-0.5",
            "1.50",
            "2.5",
            "-1234.0005",
            "999999999.9995",
            "1e-60",
            "10000.0001",
            "0.3333333333333333333333333333333333",
        ],
    ),
    (
        "name text",
        &[
            "",
            " ",
            "a",
            "Abba cab",
            "  a b ",
            "100%",
            "a_b",
            "back\\slash",
            "it's",
            "two\nlines",
            "日本a🦀",
            "-12.50",
            " 1e3",
            ".*",
        ],
    ),
    (
        "owner bytea",
        &[
            "\\x",
            "\\x00",
            "\\x00ff",
            "\\xff",
            "\\x1f9840a85d5af5bf1d1762f925bdaddc4201f984",
        ],
    ),
    (
        "timestamp timestamptz",
        &[
            "1970-01-01",
            "1969-12-31 23:59:59.999999",
            "2000-02-29 12:00",
            "2021-01-03 00:00:00.001",
            "2024-12-31 23:59:59",
        ],
    ),
    (
        "amounts numeric[]",
        &[
            "{}",
            "{1}",
            "{0,NULL,-1}",
            "{10000,10000,1000000000000000000}",
        ],
    ),
    (
        "tags text[]",
        &["{}", "{a}", "{\"\",NULL,b}", "{\"NULL\",\"a,b\",🦀}"],
    ),
];

/// One expression in both spellings.
fn expression(rng: &mut Rng, ty: char, depth: usize) -> (String, String) {
    let rules = RULES.lines().filter_map(|line| line.split_once(": "));
    let fitting =
        rules.filter(|(types, _)| types.starts_with(ty) && (depth > 0 || types.len() == 1));
    let (types, spellings) = rng.choice(fitting.collect::<Vec<_>>()).unwrap();
    let (ours, theirs) = spellings
        .split_once(" ~ ")
        .unwrap_or((spellings, spellings));
    let (mut ours, mut theirs) = (format!("({ours})"), format!("({theirs})"));
    for (index, ty) in types.chars().enumerate().skip(1) {
        let depth = rng.usize(..depth);
        let (our_arg, their_arg) = expression(rng, ty, depth);
        ours = ours.replace(&format!("${index}"), &our_arg);
        theirs = theirs.replace(&format!("${index}"), &their_arg);
    }
    (ours, theirs)
}

fn fill(db: &Db, rng: &mut Rng) {
    let fields: Vec<&str> = FIELDS.iter().map(|(field, _)| *field).collect();
    db.run(&format!(
        "{QUOTIENT}; create table t (vid bigint, block_range text, id text, {}, _gs_chain text, _gs_gid text)",
        fields.join(", ")
    ));
    for vid in 0..ROWS {
        let pick = |(_, values): &(&str, &[&str])| {
            values
                .get(rng.usize(..=values.len()))
                .map_or("null".into(), |value| literal(value))
        };
        let values: Vec<String> = FIELDS.iter().map(pick).collect();
        db.run(&format!(
            "insert into t values ({vid}, '[1,)', {vid}, {}, 'base', 'gid')",
            values.join(", ")
        ));
    }
}

/// The rows of a binary COPY.
fn copy(client: &mut postgres::Client, columns: &str) -> Vec<Row> {
    let sql = format!("copy (select {columns} from t order by vid) to stdout binary");
    let mut bytes = Vec::new();
    let read = client
        .copy_out(&sql)
        .map(|mut reader| reader.read_to_end(&mut bytes));
    assert!(matches!(read, Ok(Ok(_))), "{read:?}\nin: {sql}");
    let (mut rest, mut rows) = (&bytes[19..], Vec::new());
    while let [0, count, body @ ..] = rest {
        let mut fields = Fields::over(body);
        fields.nth(usize::from(*count) - 1);
        rest = fields.rest();
        rows.push(Row::from_encoded(
            body[..body.len() - rest.len()].to_vec().into(),
        ));
    }
    assert_eq!(rows.len(), ROWS);
    rows
}

#[test]
fn random_expressions_agree_with_postgres() {
    let postgres = Postgres::start();
    let db = postgres.database("oracle");
    fill(&db, &mut Rng::with_seed(0));
    let mut client = db.client();
    let rows = copy(&mut client, "*");
    let mut not_null = 0;
    for seed in 0..EXPRESSIONS {
        let mut rng = Rng::with_seed(seed);
        let ty = rng
            .choice("BBBIINNNSSSYTAL".as_bytes())
            .map(|ty| char::from(*ty))
            .unwrap();
        let (ours, theirs) = expression(&mut rng, ty, 4);
        let filter = if ty == 'B' { &ours } else { "TRUE" };
        let stream = transform(
            &format!("SELECT id, {ours} AS x FROM t WHERE {filter}"),
            "id",
        );
        let stream = stream.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let result = stream.shape.columns[1].ty;
        let answers = copy(
            &mut client,
            &format!("{theirs}::{}", result.postgres_name()),
        );
        for (vid, (row, answer)) in rows.iter().zip(answers).enumerate() {
            let expected = spelled(result, answer.field(0));
            let actual = output(&stream, row).map(|mut fields| fields.remove(1));
            let input = || db.value(&format!("select t::text from t where vid = {vid}"));
            assert_eq!(
                actual.as_ref(),
                Ok(&expected),
                "seed {seed}: {ours}\non {}",
                input()
            );
            assert_eq!(
                stream.branches[0].transform.matches(row),
                Ok(ty != 'B' || expected == "true")
            );
            not_null += u64::from(expected != "NULL");
        }
    }
    assert!(
        not_null > EXPRESSIONS * ROWS as u64 / 2,
        "most results are NULL"
    );
}

#[test]
fn roots_powers_and_logarithms_agree_with_postgres_to_a_hundred_digits() {
    let postgres = Postgres::start();
    let db = postgres.database("oracle");
    let numbers = [
        "0.00000007",
        "0.999999",
        "1.0001",
        "2",
        "1234.5678",
        UINT256,
    ];
    let calls = [
        "SQRT(#)",
        "LN(#)",
        "LOG(7, #)",
        "POWER(#, 0.3)",
        "POWER(#, -3)",
        "EXP(# % 100)",
        "EXP(-(# % 100))",
    ];
    let mut cases: Vec<String> = calls
        .iter()
        .flat_map(|call| numbers.map(|number| call.replace('#', &format!("[{number}]"))))
        .collect();
    cases.push("POWER([1.0001], -887272)".into());
    for case in cases {
        let ours = super::evaluate(&case.replace(['[', ']'], "")).unwrap();
        let theirs = case.replace(']', "::numeric(900, 500)").replace('[', "");
        assert_eq!(
            db.value(&format!(
                "select abs({ours} - x) <= abs(x) * 5e-100 from {theirs} as x"
            )),
            "t",
            "{case} = {ours}"
        );
    }
}
