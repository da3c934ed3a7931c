//! A new version widens a column that a view uses.

use super::as_role;
use crate::support::*;

fn version(ty: &str, column: &str) -> Layout {
    Layout::entity(
        "Pool",
        "pool",
        &format!("fee: {ty}!"),
        &format!("fee {column} not null"),
    )
}

/// A loaded pipeline, and a version in which `fee` is a BigInt.
fn widened() -> (World, Tap, Imitation) {
    let w = World::on(Postgres::start(), version("Int", "int4"));
    w.subgraph.block(&[set("pool", "p").with("fee", 5)]);
    let tap = as_role(&w, w.tap(&mirror(&["pool"], &[])), "writer");
    tap.once().succeeds();
    let next = Imitation::deploy_with(&w.source, "demo", version("BigInt", "numeric"));
    next.block(&[set("pool", "p").with("fee", "10000000000000000000000")]);
    next.skip_to(3);
    (w, tap, next)
}

#[test]
fn views_are_made_again_as_they_were() {
    let (w, tap, next) = widened();
    w.postgres.role("analyst", "role writer");
    w.postgres.role("reader", "");
    w.sink.run(
        r#"create schema "My Reports" authorization analyst;
           grant select on pool to analyst;
           create view fees with (security_barrier) as select id, fee from pool where fee > 0 with check option;
           alter view fees owner to writer;
           grant select on fees to analyst with grant option;
           grant update (id) on fees to reader;
           comment on view fees is 'it''s fees';
           comment on column fees.fee is 'in ppm';
           alter view fees alter id set default 'new';
           create rule frozen as on delete to fees do instead nothing;
           set role analyst;
           create view "My Reports".doubled (twice) as select fee * 2 from fees;
           grant select on "My Reports".doubled to public;
           create materialized view "My Reports".total as select sum(twice) from "My Reports".doubled;
           create unique index one_total on "My Reports".total (sum);
           create view "My Reports".grouped as select id, fee from pool group by id;
           reset role;
           alter default privileges for role writer grant all on tables to reader"#,
    );
    let described = || {
        w.sink.column(
            "select concat_ws(' ', oid::regclass, relowner::regrole, reloptions, obj_description(oid), relhasrules,
                    array(select x::text from unnest(coalesce(relacl, acldefault('r', relowner))) x order by 1),
                    array(select concat(attname, attacl, atthasdef, col_description(attrelid, attnum))
                          from pg_attribute where attrelid = c.oid and attnum > 0 order by attnum),
                    array(select rulename from pg_rewrite where ev_class = c.oid order by 1))
             from pg_class c where relname in ('fees', 'doubled', 'total', 'one_total', 'grouped') order by relname",
        )
    };
    let before = described();
    assert_eq!(before.len(), 5);
    tap.validate().succeeds();
    tap.once().succeeds();
    next.assert_latest("pool", &w.sink, "pool");
    assert_eq!(described(), before);
    let twice = w.sink.value(r#"select twice from "My Reports".doubled"#);
    assert_eq!(twice, "20000000000000000000000");
    assert!(w.sink.has(r#""My Reports".total"#));
    assert!(!tap.once().succeeds().stderr.contains("loading"));
}

#[test]
fn what_cannot_be_made_again_is_named_before_the_load() {
    let (w, tap, next) = widened();
    for (obstacle, named, remedy) in [
        (
            "reset role; create view theirs as select fee from pool",
            "view theirs",
            "drop view theirs",
        ),
        (
            "create view fees as select fee from pool; create view shifted as select fee << 2 from fees",
            "view shifted would then fail",
            "drop view shifted",
        ),
        (
            "create function all_fees() returns setof fees language sql as 'table fees'",
            "function all_fees()",
            "drop function all_fees",
        ),
        (
            "create policy cheap on pool using (fee < 9)",
            "policy cheap",
            "drop policy cheap on pool",
        ),
        (
            "alter table pool add half int generated always as (fee / 2) stored",
            "column half",
            "alter table pool drop half",
        ),
    ] {
        w.sink
            .run(&format!("set role writer; {obstacle}; reset role"));
        for output in [tap.validate(), tap.once()] {
            output.fails(1, &["`fee` must become numeric", named]);
        }
        assert_eq!(w.sink.value("select fee from pool"), "5");
        w.sink.run(remedy);
    }
    tap.once().succeeds();
    next.assert_latest("pool", &w.sink, "pool");
}
