//! Applies a table of new rows to a feed's table, touching only the rows that differ. The new rows
//! are a load's, or a whole transaction's changes to a table that has constraints between rows.
//!
//! The subgraph's rows keep such constraints at every block, but not between two changes. Postgres
//! checks a foreign key when a statement ends, so the changes of all such tables go into one
//! statement. It checks a unique index row by row, so there the deletes come first, and a row whose
//! value another one takes is deleted and inserted again: see `reinsert`.

use std::collections::BTreeSet;

use super::catalog::{Target, contended_indexes, is_constrained};
use super::displaced::Displaced;
use super::hazards::overruled;
use super::reinsert::Reinsert;
use super::request::{Request, requirement};
use super::rows::{RowSql, among, assignments_to, differ, join, kept, staging_table};
use super::session::Session;
use crate::database::{ident, literal};
use crate::model::{CHAIN_COLUMN, Error, FeedId, GID_COLUMN, Result};
use crate::sink::Keep;
use crate::sink::protocol::table::{RowSet, place};

/// Keeps a merge's sorts and hashes off the disk.
pub const WORK_MEM: &str = "select set_config('work_mem', '32MB', true)
    where pg_size_bytes(current_setting('work_mem')) < pg_size_bytes('32MB')";

pub struct Merge {
    place: String,
    pub before: Vec<String>,
    /// Statements in the order that they must run, each with a name for it and what it returns.
    steps: Vec<(String, String, String)>,
    /// The steps must be one statement, which those of the other such merges share.
    joint: bool,
    /// A condition to require once the steps have run.
    check: Option<(String, Error)>,
    pub after: Vec<String>,
}

impl Merge {
    /// `stale` holds for the rows, called `t`, that are to go.
    fn new(target: &Target, sql: &RowSql, source: &str, stale: &str) -> Result<Self> {
        let (table, same_key, id) = (&sql.table, &sql.same_key, &target.feed.id);
        let gives_way = sql.gives_way(|column| column.value.clone());
        let mut steps = Vec::new();
        let mut step = |statement: String, returning: &str| {
            let name = ident(&format!("{id}_{}", steps.len()));
            steps.push((name.clone(), statement, returning.into()));
            name
        };
        step(format!("delete from {table} t where {stale}"), "1");

        let (reinsert, mut removed) = (Reinsert::new(target, sql), Vec::new());
        let (returning, differs) = (reinsert.returning(), differ(&sql.columns));
        let mut updated = format!("{same_key} and {differs} and {gives_way}");
        if let Some(in_place) = reinsert.in_place() {
            let delete = format!(
                "delete from {table} t using {source} where {same_key} and ({in_place}) is not true"
            );
            removed.push(reinsert.moved(&step(delete, &returning), &in_place));
            updated += &format!(" and {in_place}");
        }
        for index in contended_indexes(target) {
            let changes = differ(&assignments_to(target, &index.reads));
            let equal = assignments_to(target, &index.columns);
            let mut delete = format!(
                "delete from {table} t using {source} where {same_key} and {gives_way} and {changes}"
            );
            if index.by_equality && !index.loosely_collated && !equal.is_empty() {
                let taken = equal.iter().map(|c| format!("t.{} = {}", c.name, c.stored));
                delete += &format!(
                    " and exists (select from {source} where {})",
                    join(taken, " and ")
                );
            }
            removed.push(format!("select * from {}", step(delete, &returning)));
        }

        let set = sql.list(|c| format!("{} = {}", c.name, c.value));
        step(
            format!("update {table} t set {set} from {source} where {updated}"),
            "1",
        );

        let absent = format!("{source} where not exists (select from {table} t where {same_key})");
        let raced = target.shared() && !target.key_has_gid();
        let on_conflict = if raced {
            sql.on_conflict()
        } else {
            String::new()
        };
        step(format!("{} {on_conflict}", sql.insert(&absent)), "1");

        if !removed.is_empty() {
            step(reinsert.insert(&removed.join(" union all ")), "1");
        }

        let place = place(&target.feed);
        let gone = format!("not exists (select from {table} t where {stale})");
        let check = (
            format!("{gone} and {}", sql.arrived(source)),
            overruled(target).at(&place),
        );
        let (mut before, mut after) = (Vec::new(), Vec::new());
        if let Some(displaced) = Displaced::of(target, sql)? {
            before = vec![displaced.hand_over(stale), displaced.before_upsert(source)];
            after = displaced.after_upsert(source);
        }
        Ok(Self {
            place,
            before,
            steps,
            joint: is_constrained(target) || !removed.is_empty(),
            check: (!target.table.details.triggers.is_empty()).then_some(check),
            after,
        })
    }

    /// For a table of changes, in which a delete has no vid.
    pub fn of_changes(target: &Target, changes: &str) -> Result<Self> {
        let sql = RowSql::for_table(target)?;
        let source = format!("(select * from {changes} where vid is not null) s");
        let stale = format!(
            "exists (select from {changes} s where s.vid is null and {})
             and not exists (select from {source} where {})",
            sql.removes, sql.same_key
        );
        let mut merge = Self::new(target, &sql, &source, &stale)?;
        if let Some(displaced) = Displaced::of(target, &sql)? {
            let deletes = format!("(select * from {changes} where vid is null) s");
            merge.before.insert(0, displaced.forget_keys(&deletes));
        }
        Ok(merge)
    }

    pub fn of_eviction(target: &Target, gone: &FeedId) -> Self {
        let delete = format!(
            "delete from {} t where {}",
            target.table.name,
            among(RowSet::WrittenBy(gone))
        );
        Self {
            place: place(&target.feed),
            before: Vec::new(),
            steps: vec![(ident(&format!("{gone}_gone")), delete, "1".into())],
            joint: is_constrained(target),
            check: None,
            after: Vec::new(),
        }
    }

    /// `adopting` has the networks whose foreign rows are some feed's to adopt.
    pub fn of_load(
        target: &Target,
        keep: Keep,
        dropped: &[String],
        adopting: &BTreeSet<String>,
    ) -> Result<Self> {
        let (sql, staging) = (RowSql::for_table(target)?, staging_table(&target.feed.id));
        let (table, source) = (&sql.table, format!("{staging} s"));
        let (own, kept) = (among(target.own_rows()), kept(&target.feed, keep));
        let vanished = format!("not exists (select from {source} where {})", sql.same_key);
        let mut before = vec![WORK_MEM.into(), format!("analyze {staging}")];

        let dropped = target.writable(dropped);
        if !dropped.is_empty() {
            let set = join(dropped.iter().map(|name| format!("{name} = null")), ", ");
            let any = format!("num_nonnulls({}) > 0", dropped.join(", "));
            before.push(format!("update {table} t set {set} where {own} and {any}"));
        }

        let mut unclaimed = "false".into();
        if target.registered()?.adopting && target.table.has_gid() {
            if target.key_has_gid() {
                before.push(claim_matches(target, &sql, &source));
            }
            // History that the source has pruned matches nothing, and becomes this feed's as it is.
            unclaimed = left_to_adopt(target, adopting);
            before.push(format!(
                "update {table} t set {GID_COLUMN} = {} || replace(gen_random_uuid()::text, '-', '')
                 where {vanished} and {unclaimed} and {kept} and {}",
                literal(&format!("{}-", target.feed.id)),
                on_chain(target, &target.feed.deployment.network),
            ));
        }
        let stale = format!("{vanished} and ({own} and not {kept} or {unclaimed})");
        before.extend(Displaced::of(target, &sql)?.map(|displaced| displaced.forget(keep)));
        let mut merge = Self::new(target, &sql, &source, &stale)?;
        merge.before.splice(..0, before);
        merge.after.push(format!("drop table {staging}"));
        Ok(merge)
    }
}

pub async fn apply(session: &mut Session, merges: Vec<Merge>) -> Result<()> {
    let (mut definitions, mut order, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for merge in &merges {
        let alone = merge.steps.iter().filter(|_| !merge.joint);
        let statements = merge.before.iter().chain(alone.map(|step| &step.1));
        for statement in statements {
            let request = Request::once(&**statement, []);
            session.at(&*merge.place).change(request).await?;
        }
        for (name, statement, returning) in merge.steps.iter().filter(|_| merge.joint) {
            definitions.push(format!("{name} as ({statement} returning {returning})"));
            order.push(format!("(select count(*) from {name})"));
        }
        places.extend(merge.joint.then_some(&*merge.place));
    }
    if !definitions.is_empty() {
        // Each step runs to its end when it is counted.
        let sql = format!(
            "with {} select {}",
            definitions.join(", "),
            order.join(", ")
        );
        let request = Request::once(sql, []);
        session.at(places.join(", ")).change(request).await?;
    }
    for merge in merges {
        let session = session.at(merge.place);
        if let Some((condition, error)) = merge.check {
            let request = Request::once(requirement(&condition), []);
            session.queue(request.or(error)).await?;
        }
        for statement in merge.after {
            session.change(Request::once(statement, [])).await?;
        }
    }
    Ok(())
}

fn on_chain(target: &Target, network: &str) -> String {
    match target.table.column(CHAIN_COLUMN) {
        Some(_) => format!("t.{CHAIN_COLUMN}::text = {}", literal(network)),
        None => "true".into(),
    }
}

/// Holds where `t` is foreign, and no other feed may yet claim it.
fn left_to_adopt(target: &Target, adopting: &BTreeSet<String>) -> String {
    let networks = target.networks_of_other_adopters(adopting);
    let theirs =
        networks.map(|network| format!(" and ({}) is not true", on_chain(target, network)));
    format!("({}{})", among(RowSet::Foreign), join(theirs, ""))
}

/// Gives our `_gs_gid` to one foreign row of each key and chain, so that it is updated in place
/// and keeps its extra columns.
fn claim_matches(target: &Target, sql: &RowSql, source: &str) -> String {
    let (feed, table, gid) = (&target.feed, &sql.table, target.feed.shape.gid());
    let by = assignments_to(target, &target.adoption_key()).into_iter();
    let mut matches: Vec<_> = by.map(|c| format!("t.{} = {}", c.name, c.value)).collect();
    matches.push(match matches.is_empty() {
        true => "false".into(),
        false => on_chain(target, &feed.deployment.network),
    });
    format!(
        "update {table} t set {GID_COLUMN} = found.gid from (
            select distinct on (s.c{gid}) s.c{gid} as gid, t.tableoid as part, t.ctid as place
            from {table} t join {source} on {}
            where {} and not exists (
                select from {table} own where own.{GID_COLUMN} = s.c{gid} collate \"default\")) found
         where t.tableoid = found.part and t.ctid = found.place",
        matches.join(" and "),
        among(RowSet::Foreign),
    )
}
