//! Random queries that Flink and Postgres spell alike, and that cannot fail.
//!
//! Each has the same four columns, so that any can be the input of any other: `k` and `j` are small
//! integers, `v` is a number of any size, and `t` is text. All can be NULL.

use fastrand::Rng;

/// `#` stands for another query, and `{a|b}` for one of its parts.
const LEAVES: &[&str] = &[
    "SELECT k, j, v, t FROM {one|two}",
    "SELECT j AS k, k AS j, v, t FROM {one|two} WHERE {v > 0|k <> 1|t IS NOT NULL}",
    "SELECT k, item AS j, v, t FROM {one|two} CROSS JOIN UNNEST(items) AS u (item)",
];

const STEPS: &[&str] = &[
    "SELECT {a.k|b.k|COALESCE(a.k, b.k)} AS k, {a|b}.j, {a.v|b.v|a.v + b.v} AS v, {a|b}.t \
     FROM # a {|INNER|LEFT|LEFT OUTER|RIGHT|FULL} JOIN # b ON {a.k = b.k|b.j = a.k|a.k + 1 = b.k|a.t = b.t|a.v = b.v|a.k = b.k AND a.j = b.j}\
     {||| AND a.v < b.v| AND a.j <> b.j| AND a.j = 1| AND b.v > 0| AND (a.j = 0 OR b.j = 0)}\
     {||| WHERE a.j > 0| WHERE b.t IS NULL| WHERE a.v <= b.v| WHERE CASE WHEN a.j > 0 THEN 2 / a.j = 1 END}",
    "SELECT a.k, b.j, c.v, a.t FROM # a {|LEFT|FULL} JOIN # b ON a.k = b.k {|LEFT|RIGHT} JOIN one c ON c.k = b.j{| WHERE a.j = 1| WHERE b.v > 0}",
    "SELECT a.k, b.j, c.v, c.t FROM {one|two} a {|LEFT|RIGHT|FULL} JOIN (# b {|LEFT|FULL} JOIN one c ON c.k = b.j) ON a.k = {b.k|c.j}{| WHERE c.v > 0| WHERE b.t IS NULL}",
    "SELECT a.k, b.j, c.v, c.t FROM (one a {|LEFT|FULL} JOIN # b ON a.k = b.j) {|LEFT|RIGHT} JOIN two c ON c.k = b.k",
    "SELECT k, a.j, b.v, a.t FROM # a {|LEFT|RIGHT|FULL} JOIN # b USING (k)",
    "SELECT a.k, b.j, a.v, b.t FROM # a, # b WHERE a.j = b.k{| AND a.v <> b.v}",
    "WITH w AS # SELECT a.k, b.k AS j, b.v, a.t FROM w a {|LEFT|FULL} JOIN w b ON a.j = b.k",
    "SELECT k, {MIN(j)|MAX(j)|CAST(COUNT(*) % 3 AS INT)|CAST(COUNT(DISTINCT t) AS INT)} AS j, \
     {SUM(v)|SUM(DISTINCT v)|MIN(v)|MAX(v)|MAX(v) - MIN(v)|SUM(v) FILTER (WHERE j > 0)|ROUND(AVG(j), 6)|COUNT(v) + 0.5|SUM(v) FILTER (WHERE j IN (SELECT k FROM two))} AS v, \
     {MIN(t)|MAX(t)|MAX(t) FILTER (WHERE v > 0)|LEFT(STRING_AGG(t, '-' ORDER BY v DESC NULLS LAST, t), 40)|LEFT(STRING_AGG(DISTINCT t, '' ORDER BY t DESC), 40)} AS t \
     FROM # a GROUP BY k{||| HAVING COUNT(*) > 1| HAVING SUM(v) > 0| HAVING MIN(j) < 1 OR k = 2}",
    "SELECT k % 2 AS k, j, SUM(v) AS v, t FROM # a GROUP BY k % 2, a.j, 4",
    "SELECT MIN(k) AS k, CAST(COUNT(*) % 3 AS INT) AS j, v, MAX(t) AS t FROM # a GROUP BY v",
    "SELECT MAX(k) AS k, CAST(COUNT(j) % 3 AS INT) AS j, SUM(v) AS v, MIN(t) AS t FROM # a{| WHERE k = 2 AND j = 2}",
    "SELECT k, item AS j, n + 0.0 AS v, t FROM (SELECT k, MIN(t) AS t, \
     ARRAY_AGG({j ORDER BY v NULLS LAST, j DESC NULLS FIRST|DISTINCT j ORDER BY j NULLS FIRST}){| FILTER (WHERE v > 0)} AS items FROM # a GROUP BY k) g \
     CROSS JOIN UNNEST(items) WITH ORDINALITY AS u (item, n) WHERE n < 5",
    "SELECT DISTINCT k, j, {v|1.0} AS v, t FROM # a",
    "SELECT * FROM # a UNION {|ALL} SELECT * FROM # b",
    "SELECT * FROM # a WHERE {|NOT} EXISTS (SELECT {1|*} FROM # b WHERE {b.k = a.j|b.k = a.k AND b.v > a.v|b.t = a.t AND j = 1|b.j = 2 AND k = 2}){|| OR a.k = 0| AND a.v > 0}",
    "SELECT * FROM # a WHERE {k|j + 1} {|NOT} IN (SELECT {b.j|b.k} FROM # b{|| WHERE b.t = a.t| WHERE b.j IS NOT NULL AND b.v > 0})",
    "SELECT k, CASE j IN (SELECT k FROM # b WHERE b.v > 0) WHEN TRUE THEN 1 WHEN FALSE THEN 0 END AS j, v, t FROM # a",
    "SELECT k, MIN(j) AS j, SUM(v) AS v, MIN(t) AS t FROM # a GROUP BY k HAVING k IN (SELECT MAX(j) FROM # b GROUP BY t)",
    "SELECT k, {j|CAST(n AS INT)} AS j, v, t FROM (SELECT *, ROW_NUMBER() OVER ({|PARTITION BY k|PARTITION BY t, j} ORDER BY @) AS n FROM # a) r \
     WHERE {n = 1|n <= 2|n < 4|n BETWEEN 2 AND 3|3 >= n AND j > 0}",
    "SELECT * FROM # a ORDER BY @ LIMIT {1|3|5}{| OFFSET 2}",
];

/// Of all the columns, since Postgres breaks ties as it likes.
const ORDER: &str = "v {ASC|DESC} NULLS {FIRST|LAST}, t {ASC|DESC} NULLS {FIRST|LAST}, k NULLS LAST, j DESC NULLS FIRST";

/// `first` chooses the outermost step, so that a series of queries has them all.
pub fn query(rng: &mut Rng, depth: usize, first: Option<usize>) -> String {
    let template = match depth {
        0 => LEAVES[rng.usize(..LEAVES.len())],
        _ => STEPS[first.unwrap_or_else(|| rng.usize(..)) % STEPS.len()],
    };
    let (template, choices) = (
        template.replace('@', ORDER),
        regex::Regex::new(r"\{([^}]*)\}|#").unwrap(),
    );
    let sql = choices.replace_all(&template, |found: &regex::Captures| match found.get(1) {
        Some(parts) => rng
            .choice(Vec::from_iter(parts.as_str().split('|')))
            .unwrap()
            .to_owned(),
        None => {
            let depth = rng.usize(..depth);
            format!("({})", query(rng, depth, None))
        }
    });
    sql.into()
}
