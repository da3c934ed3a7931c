//! The `graphtap` schema and the guard: who may install them, and what is installed.
//!
//! An administrator may have installed them for a role that cannot alter them. So the tables keep
//! the columns of the first revision, and graphtap works with the functions of every revision.

use crate::database::{column, ident};
use crate::model::{Error, Result, printable};
use crate::source::connections::{Connections, PRINT_SQL};

const SCHEMA: &str = include_str!("schema.sql");
const GUARD: &str = include_str!("guard.sql");

/// Of the functions, as the comment that `schema.sql` puts on `graphtap.tap` gives it.
const REVISION: i32 = 2;

/// Keeps installing, listing a pipeline and uninstalling apart, until the transaction ends.
pub const SET_UP_LOCK: &str =
    "select pg_advisory_xact_lock(hashtextextended('graphtap set-up', 0))";

/// Drops what `schema.sql` and `guard.sql` made; the event triggers go with their function. The
/// schema stays if a sink in the same database keeps its tables there.
pub const UNINSTALL: &str = "\
drop function if exists graphtap.guard cascade;
drop function if exists graphtap.tap, graphtap.untap, graphtap.unpublish, graphtap.reserve;
drop table if exists graphtap.pipelines, graphtap.tapped, graphtap.positions, graphtap.repairs;
do $$ begin drop schema graphtap; exception when dependent_objects_still_exist then null; end $$;";

const INSTALLATION: &str = "
    select current_user::text, me.rolsuper,
           p.oid is not null and 4 = (select count(*) from pg_class where relnamespace = n.oid
                                         and relname in ('pipelines', 'tapped', 'positions', 'repairs')),
           coalesce(substring(obj_description(p.oid, 'pg_proc') from '^revision ([0-9]{1,4})$')::int4, 1),
           coalesce(pg_has_role(p.proowner, 'usage'), true),
           has_schema_privilege(n.oid, 'usage') and has_function_privilege(p.oid, 'execute'),
           has_database_privilege(current_database(), 'create'),
           coalesce((select not rolsuper from pg_roles where oid = n.nspowner), false),
           (select case when count(*) = 2 then every(evtenabled in ('O', 'A')) end
              from pg_event_trigger where evtname in ('graphtap_guard', 'graphtap_guard_drop'))
      from pg_roles me
      left join pg_namespace n on n.nspname = 'graphtap'
      left join pg_proc p on p.pronamespace = n.oid and p.proname = 'tap'
     where me.rolname = current_user";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Active,
    Disabled,
    Missing,
}

/// What is installed in one database, and what the role can do about it.
pub struct Installation {
    pub role: String,
    superuser: bool,
    complete: bool,
    revision: i32,
    may_alter: bool,
    /// `None` if there is nothing to use yet.
    may_use: Option<bool>,
    may_create: bool,
    owner_is_no_superuser: bool,
    pub guard: Guard,
}

impl Installation {
    pub async fn read(db: &Connections) -> Result<Self> {
        let row = db.query_one(INSTALLATION, &[]).await?;
        Ok(Self {
            role: column(&row, 0)?,
            superuser: column(&row, 1)?,
            complete: column(&row, 2)?,
            revision: column(&row, 3)?,
            may_alter: column(&row, 4)?,
            may_use: column(&row, 5)?,
            may_create: column(&row, 6)?,
            owner_is_no_superuser: column(&row, 7)?,
            guard: match column(&row, 8)? {
                Some(true) => Guard::Active,
                Some(false) => Guard::Disabled,
                None => Guard::Missing,
            },
        })
    }

    /// Why the role cannot run pipelines here.
    pub fn refusal(&self, db: &Connections) -> Option<Error> {
        let denies = format!("denies the role {}", printable(&self.role));
        Some(match self.may_use {
            _ if self.superuser && self.owner_is_no_superuser => db.refusal(
                "has a graphtap schema that a lesser role owns, whose code a superuser must not run",
                "connect as that role, or run `graphtap delete` for each pipeline as that role first",
            ),
            Some(false) => db.refusal(
                format_args!("{denies} the privilege to use its graphtap schema"),
                PRINT_SQL,
            ),
            None if !self.may_create => db.refusal(
                format_args!("{denies} the CREATE privilege on the database"),
                format!("grant it, or {PRINT_SQL}"),
            ),
            _ => return None,
        })
    }

    /// Whether `graphtap.tap` undoes changes to the publication, or will once `run` has upgraded it.
    pub fn mends_publication(&self) -> bool {
        self.revision >= REVISION || self.may_upgrade()
    }

    pub fn is_complete(&self) -> bool {
        self.complete
    }

    fn may_upgrade(&self) -> bool {
        self.may_alter && self.may_create
    }

    /// Whether the guard works, or surely will once `run` has installed it.
    pub fn will_be_guarded(&self) -> bool {
        self.guard == Guard::Active || self.guard == Guard::Missing && self.superuser
    }

    /// Installs what is missing or outdated, as far as the role may. Only trying tells whether a
    /// role that is no superuser may create event triggers, which `try_guard` asks for.
    pub async fn ensure(self, db: &Connections, try_guard: bool) -> Result<Self> {
        if let Some(refusal) = self.refusal(db) {
            return Err(refusal);
        }
        let schema = !self.complete || self.revision < REVISION && self.may_upgrade();
        let guard = self.guard == Guard::Missing && (self.superuser || try_guard && self.may_alter);
        let install = async |script| {
            let quiet = "set local client_min_messages = error";
            db.execute(&format!("{quiet}; {SET_UP_LOCK}; {script}"))
                .await
        };
        if schema {
            install(SCHEMA).await?;
        }
        if guard {
            match install(GUARD).await {
                Err(error) if !self.superuser && !error.is_transient() => {
                    tracing::debug!("cannot install the guard: {}", error.message);
                }
                done => done?,
            }
        }
        match schema || guard {
            true => Self::read(db).await,
            false => Ok(self),
        }
    }
}

/// The transaction with which an administrator lets `role` run pipelines in a database.
pub fn grant_sql(role: &str) -> String {
    let role = ident(role);
    let rights = include_str!("administrator.sql");
    format!(
        "begin;\n\n{rights}\n{SCHEMA}\n{GUARD}
grant usage on schema graphtap, subgraphs to {role};
grant select on graphtap.tapped to {role};
grant select, insert, update, delete
   on graphtap.pipelines, graphtap.positions, graphtap.repairs to {role};
grant execute on function graphtap.tap, graphtap.untap, graphtap.unpublish to {role};
grant select on all tables in schema subgraphs to {role};
grant select on public.deployment_schemas, public.ethereum_networks to {role};

commit;\n"
    )
}
