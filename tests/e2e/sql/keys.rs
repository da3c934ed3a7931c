//! Which primary keys are accepted, and what they mean.

use graphtap::model::{Result, RowBuilder, Scalar};
use graphtap::transform::{Compiled, CompiledStream};

use super::{assert_fails, columns, compiled_with, output, plan, row_wise, sample, transform};

fn keyed_by(id: Scalar, expression: &str) -> Result<CompiledStream> {
    let plan = plan(&[(
        "out",
        &format!("SELECT {expression} AS k, name FROM t"),
        "k",
    )]);
    row_wise(compiled_with(&plan, id))
}

#[test]
fn a_key_that_keeps_ids_apart_is_accepted() {
    for (id, key) in [
        (Scalar::Text, "id || '-' || _gs_chain"),
        (Scalar::Text, "CONCAT('base-', id)"),
        (Scalar::Text, "CONCAT(UPPER(_gs_chain), id)"),
        (Scalar::Text, "CONCAT_WS(':', _gs_chain, id)"),
        (Scalar::Text, "CAST(id AS STRING)"),
        (Scalar::Text, "SHA256(id || _gs_chain)"),
        (Scalar::Text, "owner || '-' || id"),
        (Scalar::Text, "amount || '-' || id"),
        (Scalar::Text, "id || ':' || small"),
        (Scalar::Text, "MD5(name) || id"),
        (Scalar::Text, "_gs_gid || name"),
        (
            Scalar::Text,
            "CASE _gs_chain WHEN 'base' THEN 'b-' || id ELSE id END",
        ),
        (Scalar::Bytes, "CONCAT('0x', LOWER(HEX(id)))"),
        (Scalar::Bytes, "id || '-' || name || '-' || name"),
        (Scalar::Bytes, "CONCAT_WS('-', id, name)"),
        (Scalar::Int8, "CAST(id AS VARCHAR(40))"),
        (Scalar::Int8, "CAST(id AS DECIMAL(38, 0)) + 1000000"),
    ] {
        let stream = keyed_by(id, key).unwrap_or_else(|error| panic!("{key}: {error}"));
        assert!(!stream.history, "{key}");
    }
}

#[test]
fn a_key_that_entities_could_share_needs_state() {
    for (id, key) in [
        (Scalar::Text, "name"),
        (Scalar::Text, "'constant'"),
        (Scalar::Text, "LOWER(id)"),
        (Scalar::Text, "LEFT(id, 42)"),
        (Scalar::Text, "MD5(id)"),
        (Scalar::Text, "CAST(id AS BIGINT)"),
        (Scalar::Text, "CAST(id AS VARCHAR(42))"),
        (Scalar::Text, "id || '-' || name"),
        (Scalar::Text, "id || '-' || small"),
        (Scalar::Text, "id || vid"),
        (Scalar::Text, "CONCAT_WS('-', owner, id)"),
        (Scalar::Text, "IF(flag, 'a' || id, id)"),
        (Scalar::Text, "COALESCE(name, id)"),
        (Scalar::Bytes, "id || owner"),
        (Scalar::Bytes, "HEX(id) || 'A' || name"),
        (Scalar::Bytes, "LOWER(TO_BASE64(id))"),
        (Scalar::Int8, "id + small"),
        (Scalar::Int8, "id / 2"),
        (Scalar::Int8, "CAST(id AS BOOLEAN)"),
    ] {
        assert_fails(keyed_by(id, key).map(|_| key), "it needs state");
    }
    assert_fails(
        transform("SELECT name AS id FROM t", "id"),
        "it needs state",
    );
    assert_fails(
        transform("SELECT name FROM t", "id"),
        "selects no column `id`",
    );
    assert_fails(
        transform("SELECT id, NOW() AS n FROM t", "id, n"),
        "the clock",
    );
}

#[test]
fn a_key_says_whether_it_is_history_widens_and_is_stable() {
    for (sql, key, expected) in [
        (
            "SELECT id AS account FROM t",
            "account",
            (false, true, true),
        ),
        ("SELECT * FROM t", "vid", (true, true, true)),
        ("SELECT * FROM t", "_gs_gid", (false, false, true)),
        ("SELECT * FROM t", "id, _gs_chain", (false, false, true)),
        ("SELECT * FROM t", "name, id", (false, false, false)),
        ("SELECT * FROM t", "id, vid", (true, false, false)),
        (
            "SELECT id || '-' || vid AS k FROM t",
            "k",
            (true, false, false),
        ),
        (
            "SELECT _gs_chain || vid AS k FROM t",
            "k",
            (true, false, true),
        ),
    ] {
        let stream = transform(sql, key).unwrap();
        let stable = stream.branches[0].transform.key_is_stable();
        assert_eq!(
            (stream.history, stream.shape.widens, stable),
            expected,
            "{sql}: {key}"
        );
    }
}

#[test]
fn a_key_must_also_keep_subgraphs_and_arms_apart() {
    let union = |a: &str, b: &str, key| transform(&format!("SELECT {a} UNION ALL SELECT {b}"), key);
    assert!(union("id FROM t", "id FROM t", "id").unwrap().shape.widens);
    assert!(union("id, 'in' AS way FROM t", "id, 'out' FROM t", "id, way").is_ok());
    assert!(union("id || '-in' AS k FROM t", "id || '-out' FROM t", "k").is_ok());
    assert!(
        union(
            "id, _gs_chain FROM t",
            "id, _gs_chain FROM other",
            "id, _gs_chain"
        )
        .is_ok()
    );
    assert_fails(
        union(
            "id, _gs_chain FROM t",
            "id, _gs_chain FROM dex.swap",
            "id, _gs_chain",
        ),
        "two selects",
    );
    assert_fails(
        union("'a' || id AS k FROM t", "'ab' || id FROM other", "k"),
        "two selects",
    );
    assert_fails(
        union("CAST(vid AS STRING) AS k FROM t", "id FROM other", "k"),
        "only some selects",
    );
    assert!(
        transform(
            "SELECT 'base-' || id AS k FROM `both` WHERE _gs_chain = 'base'",
            "k"
        )
        .is_ok()
    );
    assert_fails(
        transform(
            "SELECT 'x-' || id AS k FROM `both` WHERE _gs_chain <> 'x'",
            "k",
        ),
        "add `_gs_chain`",
    );
}

#[test]
fn the_chain_keeps_subgraphs_apart_only_on_different_networks() {
    let merged = transform("SELECT * FROM `both`", "id, _gs_chain").unwrap();
    assert_eq!(merged.check_networks(&[vec!["base", "celo"]]), Ok(()));
    assert_fails(
        merged.check_networks(&[vec!["base", "base"]]),
        "network `base`",
    );
    let united = transform(
        "SELECT * FROM t UNION ALL SELECT * FROM other",
        "id, _gs_chain",
    )
    .unwrap();
    assert_eq!(united.check_networks(&[vec!["base"], vec!["celo"]]), Ok(()));
    assert_fails(
        united.check_networks(&[vec!["base"], vec!["base"]]),
        "add `_gs_gid`",
    );
    let widened = transform("SELECT * FROM `both`", "id").unwrap();
    assert_eq!(widened.check_networks(&[vec!["base", "base"]]), Ok(()));
}

#[test]
fn a_key_must_keep_the_names_of_networks_apart() {
    let check = |key: &str, filter: &str, other| {
        let sql = format!("SELECT id, {key} AS k FROM `both` WHERE {filter}");
        let stream = transform(&sql, "id, k").unwrap();
        stream.check_networks(&[vec!["base", other]])
    };
    let short = "CASE _gs_chain WHEN 'celo' THEN 'c' ELSE 'other' END";
    for key in ["LEFT(_gs_chain, 1)", "id || LEFT(_gs_chain, 1)", short] {
        assert_eq!(check(key, "TRUE", "celo"), Ok(()), "{key}");
        assert_fails(check(key, "TRUE", "bsc"), "network `base` from `bsc`");
        assert_eq!(
            check(key, "small > 0 AND _gs_chain <> 'bsc'", "bsc"),
            Ok(())
        );
    }
    for key in ["UPPER(_gs_chain)", "SHA256(id || '-' || _gs_chain)"] {
        assert_eq!(check(key, "TRUE", "bsc"), Ok(()), "{key}");
    }
    assert_eq!(check("1", "small > 0 AND _gs_chain = 'bsc'", "bsc"), Ok(()));
    let sometimes = check("IF(small > 0, _gs_chain, '')", "TRUE", "celo");
    assert_fails(sometimes, "add `_gs_chain` as it is");
}

/// Makes the row and the key of the entity `id` on the first of the networks.
fn keyed_on(key: &str, id: &str, networks: [&str; 2]) -> Result<()> {
    let stream = transform(&format!("SELECT {key} AS k FROM `both`"), "k")?;
    let (network, networks) = (networks[0], [networks.to_vec()]);
    stream.check_networks(&networks)?;
    let transform = stream.transform_on(0, network, &networks)?;
    let (sample, mut row) = (sample(), RowBuilder::default());
    for (column, field) in columns(Scalar::Text).iter().zip(sample.fields()) {
        row.push(match column.name.as_str() {
            "id" => Some(id.as_bytes()),
            "_gs_chain" => Some(network.as_bytes()),
            _ => field,
        });
    }
    let (row, mut out) = (row.finish(), RowBuilder::default());
    let whole = transform.project(&row, &mut out);
    assert_eq!(whole, transform.project_key(&row, &mut out));
    whole
}

#[test]
fn a_row_stops_only_if_its_key_reads_as_another_networks() {
    let long = "base-sepolia";
    for (key, short, id) in [
        ("_gs_chain || '-' || id", "base", "sepolia-1"),
        ("id || '-' || _gs_chain", "sepolia", "1-base"),
        ("CONCAT_WS('-', 'x', _gs_chain, id)", "base", "sepolia-1"),
        (
            "CONCAT(UPPER(_gs_chain), CONCAT('-', id))",
            "base",
            "SEPOLIA-",
        ),
        ("'0x' || SHA256(_gs_chain || id)", "base", "-sepolia"),
    ] {
        let found = format!("`{short}` could be one on `{long}`");
        assert_fails(keyed_on(key, id, [short, long]), &found);
        assert_eq!(keyed_on(key, "0x1-2", [short, long]), Ok(()), "{key}");
        assert_eq!(keyed_on(key, id, [long, short]), Ok(()), "{key}");
        assert_eq!(keyed_on(key, id, [short, "celo"]), Ok(()), "{key}");
    }
    for key in ["_gs_chain || ':' || id", "_gs_chain || '-' || HEX(id)"] {
        assert_eq!(keyed_on(key, "sepolia-1", ["base", long]), Ok(()), "{key}");
    }
}

#[test]
fn a_null_key_is_an_error_and_a_key_needs_no_other_column() {
    assert_fails(
        output(
            &transform("SELECT * FROM t", "id, name").unwrap(),
            &sample(),
        ),
        "the key column `name` is NULL",
    );

    let stream = transform(
        "SELECT 1 / (small - 3) AS n, id || _gs_chain AS k, vid FROM t",
        "k",
    )
    .unwrap();
    let mut out = RowBuilder::default();
    stream.branches[0]
        .transform
        .project_key(&sample(), &mut out)
        .unwrap();
    assert_eq!(
        out.fields().collect::<Vec<_>>(),
        [None, Some(&b"abase"[..]), None]
    );
}

/// Each line is SQL, its `primary_key`, and the sink's key or a part of the refusal.
const STATEFUL: &str = "
SELECT owner, small, SUM(amount) AS n FROM t GROUP BY owner, small | owner, small | owner, small
SELECT owner, small, SUM(amount) AS n FROM t GROUP BY owner, small | owner | make it `owner, small`
SELECT owner || '-' || (small / 7) AS id, COUNT(*) AS n FROM t GROUP BY owner, small / 7 | id | id
SELECT name, COUNT(*) AS n FROM t GROUP BY name | name | _gs_gid
SELECT owner, COUNT(*) AS n FROM t GROUP BY owner | _gs_gid | _gs_gid
SELECT COUNT(*) AS n FROM t GROUP BY owner | n | could share it
SELECT 'all' AS id, SUM(amount) AS n FROM t | id | id
SELECT DISTINCT owner, small FROM t | small, owner | small, owner
SELECT a.id, b.name FROM t a JOIN other b ON b.id = a.name | id | id
SELECT a.vid, b.name FROM t a LEFT JOIN other b ON b.id = LOWER(a.name) | vid | vid
SELECT a.id, b.name FROM t a RIGHT JOIN other b ON b.id = a.name | id | could share it
SELECT a.id, b.id AS b FROM t a JOIN other b ON b.name = a.name | id | make it `id, b`
SELECT a.id, b.id AS b FROM t a LEFT JOIN other b ON b.name = a.name | id, b | _gs_gid
SELECT a.id FROM t a JOIN `both` b ON b.id = a.name | id | could share it
SELECT a.id, a._gs_chain FROM `both` a JOIN `both` b ON b.id = a.name AND b._gs_chain = a._gs_chain | id, _gs_chain | id, _gs_chain
SELECT b.id, b.name, COUNT(*) AS n FROM t a JOIN other b ON b.id = a.name GROUP BY b.id, b.name | id | id
SELECT a.name, b.small, COUNT(*) AS n FROM t a JOIN other b ON b.id = a.name GROUP BY a.name, b.small | name | name
SELECT COALESCE(a.id, b.id, c.id, '') AS id FROM t a FULL JOIN other b ON a.id = b.id FULL JOIN t c ON c.id = COALESCE(a.id, b.id) | id | id
SELECT COALESCE(a.id, b.id) AS id FROM t a FULL JOIN other b ON a.id = b.id | id | id
SELECT COALESCE(a.id, b.name) AS id FROM t a FULL JOIN other b ON a.id = b.name | id | could share it
SELECT COALESCE(a.id, b.id) AS id FROM t a FULL JOIN other b ON a.id = b.id AND a.small < b.small | id | could share it
SELECT name FROM (SELECT DISTINCT name FROM t) a FULL JOIN (SELECT DISTINCT name FROM other) b USING (name) | name | could share it
SELECT COALESCE(a.id, c.id) AS id FROM t a FULL JOIN other b ON a.id = b.id FULL JOIN t c ON c.id = COALESCE(a.id, b.id) | id | could share it
SELECT id FROM t a FULL JOIN other b USING (id) FULL JOIN t c USING (id) | id | id
SELECT b.id, c.name FROM t a JOIN other b ON b.id = a.name JOIN t c ON c.id = b.name GROUP BY b.id, c.name | id | id
SELECT a.small, b.name FROM t a LEFT JOIN other b ON b.id = CAST(a.small AS STRING) GROUP BY a.small, b.name | small, name | _gs_gid
SELECT a.name, b.small FROM t a LEFT JOIN other b ON b.id = a.name GROUP BY a.name, b.small | name | _gs_gid
SELECT a.id || '-' || a._gs_chain AS k FROM `both` a JOIN t b ON b.id = a.name | k | k
SELECT id || '-' || DATE_FORMAT(TO_TIMESTAMP_LTZ(small, 0), 'yyyy-MM-dd') AS k FROM t GROUP BY id, DATE_FORMAT(TO_TIMESTAMP_LTZ(small, 0), 'yyyy-MM-dd') | k | k
SELECT 1 AS side, owner FROM t GROUP BY 1, 2 UNION ALL SELECT 2, owner FROM t GROUP BY 1, 2 | side, owner | side, owner
SELECT 1 AS side, id, owner FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY owner ORDER BY vid) = 1 UNION ALL SELECT 2, id, owner FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY owner ORDER BY small) = 1 | side, owner | side, owner
SELECT owner FROM `both` | owner | could share it
SELECT owner FROM t UNION ALL SELECT owner FROM other | owner | could share it
SELECT owner, _gs_chain FROM `both` | owner, _gs_chain | owner, _gs_chain
SELECT id FROM t WHERE name IN (SELECT name FROM other) | id | id
SELECT * FROM (SELECT owner, ROW_NUMBER() OVER (PARTITION BY owner ORDER BY vid) AS n FROM t) WHERE n = 1 | owner | owner
SELECT * FROM (SELECT owner, ROW_NUMBER() OVER (PARTITION BY owner ORDER BY vid) AS n FROM t) WHERE n < 3 | owner | make it `owner, n`
SELECT owner FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY owner ORDER BY vid DESC) <= 1 | owner | owner
SELECT a.id FROM t a LEFT JOIN (SELECT name, ROW_NUMBER() OVER (PARTITION BY name ORDER BY vid) AS n FROM other) b ON b.name = a.id AND b.n = 1 | id | id
SELECT id FROM t ORDER BY amount DESC LIMIT 10 | id | id
SELECT 'a' AS side, owner FROM t GROUP BY owner UNION ALL SELECT 'b', owner FROM other GROUP BY owner | side, owner | side, owner
SELECT owner FROM t GROUP BY owner UNION ALL SELECT owner FROM other GROUP BY owner | owner | could share it
SELECT owner FROM t UNION SELECT owner FROM other | owner | owner
";

#[test]
fn a_querys_key_must_be_provably_unique() {
    for line in STATEFUL.lines().filter(|line| !line.is_empty()) {
        let [sql, key, expected] = Vec::from_iter(line.split(" | "))[..] else {
            panic!("{line}");
        };
        match compiled_with(&plan(&[("out", sql, key)]), Scalar::Text) {
            Ok(Compiled::Stateful(stream)) => {
                let names = stream
                    .shape
                    .key
                    .iter()
                    .map(|index| &*stream.shape.columns[*index].name);
                assert_eq!(Vec::from_iter(names).join(", "), expected, "{sql}");
            }
            Ok(Compiled::RowWise(_)) => panic!("{sql} has no state"),
            Err(error) => {
                let is_refusal = expected.contains("make it") || expected.contains("share it");
                assert!(
                    is_refusal && error.to_string().contains(expected),
                    "{sql}: {error}"
                )
            }
        }
    }
}
