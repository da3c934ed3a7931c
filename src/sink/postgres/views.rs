//! Postgres will not retype a column that a view uses. So such views, and those on top of them, are
//! dropped and made again in the same transaction.

use serde::Deserialize;
use tokio_postgres::error::SqlState;

use super::catalog::Target;
use super::errors::explain;
use super::request::{Param, Request};
use super::rows::{join, options};
use super::session::Session;
use crate::database::ident;
use crate::model::{Error, Result, printable};

/// How a query fails that no longer suits the types of its columns.
const MISTYPED: [SqlState; 4] = [
    SqlState::UNDEFINED_FUNCTION,
    SqlState::AMBIGUOUS_FUNCTION,
    SqlState::DATATYPE_MISMATCH,
    SqlState::CANNOT_COERCE,
];

/// What depends on the columns that must be retyped.
#[derive(Default, Deserialize)]
pub struct Dependents {
    /// What cannot be made again.
    blockers: Vec<String>,
    /// Each after those that it reads.
    views: Vec<View>,
}

#[derive(Deserialize)]
struct View {
    oid: u32,
    name: String,
    bare_name: String,
    schema: String,
    drop: String,
    create: String,
    /// Owner, grants, comments, defaults, triggers, rules and indexes.
    restore: Vec<String>,
}

impl Dependents {
    pub async fn find(session: &mut Session, target: &Target) -> Result<Self> {
        let columns: Vec<_> = target.mistyped().map(|(column, _)| &column.name).collect();
        if columns.is_empty() || !target.table.created() {
            return Ok(Self::default());
        }
        let params = [Param::text(&target.table.name), Param::json(&columns)];
        let request = Request::once(include_str!("views.sql"), params);
        session.json([request]).await
    }

    pub async fn problems(&self, session: &mut Session, target: &Target) -> Result<Vec<Error>> {
        let change = target.mistyped().map(|(column, _)| {
            format!(
                "`{}` must become {}",
                column.name,
                target.wanted_type(column).full
            )
        });
        let change = join(change, " and ");
        let refusal = |obstacle: String| {
            Error::definite(printable(&format!("its column {change}, but {obstacle}")))
                .remedy("drop that, and create it again once the new version is loaded")
        };
        let blocked = self.blockers.iter();
        let mut problems: Vec<_> = blocked
            .map(|what| refusal(format!("is used by {what}")))
            .collect();
        problems.extend(self.broken_view(session, target).await?.map(refusal));
        Ok(problems)
    }

    /// Tries each view without altering anything: a `WITH` query that has the new types hides the
    /// table, and the views before it hide theirs.
    async fn broken_view(&self, session: &mut Session, target: &Target) -> Result<Option<String>> {
        let options = options(&target.feed)?;
        let schemas = self.views.iter().map(|view| format!(", {}", view.schema));
        let path = format!(
            "set local search_path = {}{}",
            ident(&options.schema),
            join(schemas, "")
        );
        let columns = target.table.columns.iter().map(|stored| {
            let retyped = target
                .mistyped()
                .find(|(column, _)| column.name == stored.name);
            let ty = retyped.map_or(stored.ty.clone(), |(column, _)| target.wanted_type(column));
            format!("null::{} as {}", ty.full, ident(&stored.name))
        });
        let mut with = format!(
            "with {} as (select {})",
            ident(&options.table),
            join(columns, ", ")
        );
        for view in &self.views {
            let sql = format!("{path}; select rtrim(pg_get_viewdef({}), ';')", view.oid);
            let query = session
                .attempt(&sql, false)
                .await?
                .map_err(explain)?
                .concat();
            let longer = format!("{with}, {} as ({query})", view.bare_name);
            let sql = format!("{path}; explain {longer} select");
            match session.attempt(&sql, false).await? {
                Ok(_) => with = longer,
                Err(error) if error.code().is_some_and(|code| MISTYPED.contains(code)) => {
                    let cause = explain(error).message;
                    return Ok(Some(format!(
                        "the view {} would then fail: {cause}",
                        view.name
                    )));
                }
                // Such as a GROUP BY that relies on the table's primary key.
                Err(_) => {}
            }
        }
        Ok(None)
    }

    pub async fn drop_views(&self, session: &mut Session) -> Result<()> {
        let drops = self.views.iter().rev().map(|view| view.drop.clone());
        session.run(join(drops, ";")).await
    }

    pub async fn create_views(&self, session: &mut Session) -> Result<()> {
        for view in &self.views {
            session.run(&view.create).await?;
            session.revoke_defaults(&[&view.name], "").await?;
            session.run(view.restore.join(";")).await?;
        }
        Ok(())
    }
}
