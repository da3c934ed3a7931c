//! Errors in a pipeline file point at the fault, and suggest only what would help.

use crate::support::*;

const SOURCE: &str = "sources:
  account: {type: subgraph_entity, name: account, subgraphs: [{name: demo}]}";

fn offline(sink: &str) -> Output {
    Tap::new(&format!("{SOURCE}\nsinks:\n  {sink}\n")).on_file(&["validate", "--offline"])
}

#[test]
fn an_error_in_flow_style_shows_its_place_and_no_secret() {
    let output = offline("out: {type: postgres, secret_name: hunter2, tabel: t, from: account}");
    let shown = "
    4 |   out: {type: …, secret_name: …, tabel: …, from: …}
      |                                  ^
  help: the nearest names are `table`";
    output.fails(2, &["pipeline.yaml:4:47: unknown key `tabel`", shown]);

    let output = offline(r#"{"out": {"x-a": "b, hunter2: c", "type": "print", "from": "acount"}}"#);
    let shown = r#"
    4 |   {… {…, "type": …, "from": "acount"}}
      |                             ^"#;
    output.fails(2, &[shown]);
}

#[test]
fn an_unknown_placeholder_is_refused() {
    let sink = |keys| format!("out: {{type: postgres, from: account, secret_name: S, {keys}}}");
    offline(&sink("schema: s, table: '{entity}_{chain}'"))
        .fails(2, &["`table` has the placeholder `{chain}`", "`{entity}`"]);
    offline(&sink("schema: '{entity}', table: t"))
        .fails(2, &["`schema` has the placeholder `{entity}`"]);
    offline(&sink("schema: s, table: 'a_{entity}'")).succeeds();
}

#[test]
fn a_suggestion_is_one_that_would_help() {
    let w = World::new();
    let validate = |column: &str| {
        let transform = format!("t: {{primary_key: id, sql: 'SELECT id, {column} FROM account'}}");
        let sink = "out: {type: print, from: t}";
        w.tap(&format!(
            "{SOURCE}\ntransforms: {{{transform}}}\nsinks: {{{sink}}}"
        ))
        .validate()
    };
    validate("TO_TIMESTAMP(balance)").fails(2, &["TO_TIMESTAMP_LTZ(seconds, 0)"]);
    validate("TO_TIMESTAMP_LTZ(balance, 0)").succeeds();
    validate("balanse").fails(2, &["the nearest names are `balance`\n"]);
    validate("owner").fails(2, &["no name is like it; there are `_gs_chain`, "]);
    validate("KECCAK(id)").fails(2, &["no name is like it; docs/sql.md lists the functions"]);
}
