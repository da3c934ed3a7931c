//! Which primary keys are accepted, and what they mean.

use graphtap::model::{Result, RowBuilder, Scalar};
use graphtap::transform::{CompiledStream, Compiler};

use super::{assert_fails, columns, output, plan, sample, transform};

fn keyed_by(id: Scalar, expression: &str) -> Result<CompiledStream> {
    let plan = plan(&[(
        "out",
        &format!("SELECT {expression} AS k, name FROM t"),
        "k",
    )]);
    Compiler::new(&plan).compile("out", &|_| Ok(columns(id)))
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
fn a_key_that_entities_could_share_is_refused() {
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
        assert_fails(keyed_by(id, key).map(|_| key), "add it to the key");
    }
    assert_fails(
        transform("SELECT name AS id FROM t", "id"),
        "several entities could share it",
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
        "two arms",
    );
    assert_fails(
        union("'a' || id AS k FROM t", "'ab' || id FROM other", "k"),
        "two arms",
    );
    assert_fails(
        union("CAST(vid AS STRING) AS k FROM t", "id FROM other", "k"),
        "only some arms",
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
