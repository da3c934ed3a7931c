//! Everything in the source's set-up that exactness rests on, and what becomes of a change to it.
//!
//! The list follows Postgres's references for `ALTER PUBLICATION`, `ALTER TABLE`,
//! `pg_replication_slots` and the settings of a session. A *gap* means that the table is tapped
//! again and the WAL before that moment is not trusted for it, so the engine reads the missed blocks
//! from the tables, or reloads. Each commit first asks whether there has been one.
//!
//! | Change | Seen by | Becomes |
//! |---|---|---|
//! | **Publication** | | |
//! | `SET (publish…)`, `RENAME`, `OWNER TO`, even if undone | The version of its catalog row, in `signature` | A gap |
//! | `DROP TABLE`, `SET TABLE`, a row filter or a column list, even if undone | The OID of the table's membership | A gap |
//! | Dropped | Its OID, recorded with the slot | A new slot |
//! | Made again `FOR ALL TABLES`, or given to a role that graphtap lacks | [`REQUIREMENTS`] | Named |
//! | `ADD TABLE`, `ADD TABLES IN SCHEMA` | | Nothing: other rows are passed over |
//! | **Table** | | |
//! | `REPLICA IDENTITY` | `relreplident`; if undone, an old row that the WAL lacks | A gap; a reload |
//! | Dropped or replaced, unless the guard followed | The membership of the table of that name | A gap |
//! | `RENAME`, `SET SCHEMA`, `OWNER TO`, even if undone | The version of its row type, in `signature` | A gap |
//! | graphtap's `SELECT` revoked | The privilege | A gap |
//! | `ALTER COLUMN TYPE`, `DROP COLUMN`, `RENAME COLUMN` | Its columns, in `signature` | A reload; named if a field is gone or has another type |
//! | `ADD COLUMN` | | Nothing, until the next start reads the layout |
//! | `SET UNLOGGED`, `INHERIT` from it, partitions, a view in its place | [`REQUIREMENTS`] | Named |
//! | Row security | [`REQUIREMENTS`]; and `row_security = off` fails a read that a policy could filter | Named |
//! | `TRUNCATE`; a write by a person, a trigger or a rule | The WAL | A reload |
//! | `ATTACH` as a partition, storage, statistics, constraints, defaults, `VACUUM FULL` | | Nothing: the rows and their WAL stay as they were |
//! | **Slot** | | |
//! | Dropped, invalidated, temporary, two-phase, or of another plugin | `slot` | A new slot |
//! | Advanced or made again by someone else | Its position | A reload |
//! | In another database | `registry` | Another name |
//! | **Guard** | | |
//! | Dropped, disabled or bypassed | `schema` | A warning. The swap that it misses is a replaced table. |
//! | **Server and role** | | |
//! | `wal_level`, `REPLICATION`, `default_transaction_read_only` | `preflight`, and the server's errors | Named |
//! | `synchronous_standby_names` | `synchronous` | Nothing: graphtap is never chosen |
//! | Timeouts, isolation, formats, `search_path`, `synchronous_commit` | | Nothing: each session sets its own |

use crate::database::ident;
use crate::model::{Error, printable};
use crate::source::connections::{Connections, PRINT_SQL};

/// Finds the tables named in `$2` and `$3` as `t`, each one's catalog row as `c`, the publication
/// `$1` as `p`, and the table's membership of it as `r`.
pub const TABLES: &str = "
    unnest($2::text[], $3::text[]) t (schema_name, table_name)
    join pg_namespace n on n.nspname = t.schema_name
    join pg_class c on c.relnamespace = n.oid and c.relname = t.table_name
    left join pg_publication p on p.pubname = $1::text
    left join pg_publication_rel r on r.prpubid = p.oid and r.prrelid = c.oid";

/// The role whose rights `graphtap.tap` has, or will have.
const DEFINER: &str = "coalesce(
    (select proowner from pg_proc f join pg_namespace g on g.oid = f.pronamespace
      where g.nspname = 'graphtap' and f.proname = 'tap'),
    (select oid from pg_roles where rolname = current_user))";

const WITHHOLDS: &str =
    "(p.pubviaroot or not (p.pubinsert and p.pubupdate and p.pubdelete and p.pubtruncate))";
/// These columns exist from Postgres 15.
const FILTERS: &str = "jsonb_strip_nulls(to_jsonb(r)) ?| '{prqual,prattrs}'";

pub struct Requirement {
    /// SQL over [`TABLES`] that is true if it is not met.
    broken: &'static str,
    /// Whether the current `graphtap.tap` mends it.
    pub mendable: bool,
    cause: &'static str,
    remedy: &'static str,
}

/// The mendable ones come last, so that the first broken one decides.
const REQUIREMENTS: [Requirement; 9] = [
    Requirement {
        broken: "c.relkind <> 'r'",
        mendable: false,
        cause: "has a partitioned table or a view in place of {table}, which graphtap cannot follow",
        remedy: "make it a plain table again, as `graphman copy` does, or leave the entity out",
    },
    Requirement {
        broken: "c.relpersistence <> 'p'",
        mendable: false,
        cause: "writes no WAL for {table}, which is unlogged",
        remedy: "run `ALTER TABLE {table} SET LOGGED`",
    },
    Requirement {
        broken: "c.relhassubclass and exists (select from pg_inherits where inhparent = c.oid)",
        mendable: false,
        cause: "has a table that inherits from {table}, whose rows queries see but the WAL does not carry",
        remedy: "run `ALTER TABLE child NO INHERIT {table}` for each child that pg_inherits lists",
    },
    Requirement {
        broken: "row_security_active(c.oid)",
        mendable: false,
        cause: "has row security on {table}, which may hide rows from the role {role}",
        remedy: "run `ALTER ROLE {role} BYPASSRLS`, or `ALTER TABLE {table} DISABLE ROW LEVEL SECURITY`",
    },
    Requirement {
        broken: "not pg_has_role({definer}, c.relowner, 'usage')",
        mendable: false,
        cause: "denies the role {role} the privilege to publish {table}, which {owner} owns",
        remedy: "{print_sql}, or make the role a member of {owner}",
    },
    Requirement {
        broken: "p.puballtables",
        mendable: false,
        cause: "has a publication {publication} FOR ALL TABLES, which is not the one that graphtap made",
        remedy: "run `DROP PUBLICATION {publication}`",
    },
    Requirement {
        broken: "not pg_has_role({definer}, p.pubowner, 'usage')",
        mendable: false,
        cause: "has given the publication {publication} to another owner",
        remedy: "run `ALTER PUBLICATION {publication} OWNER TO {definer}`",
    },
    Requirement {
        broken: WITHHOLDS,
        mendable: true,
        cause: "does not publish every change through the publication {publication}",
        remedy: "run `ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate', publish_via_partition_root = false)`",
    },
    Requirement {
        broken: FILTERS,
        mendable: true,
        cause: "has a row filter or a column list for {table} in the publication {publication}",
        remedy: "run `ALTER PUBLICATION {publication} DROP TABLE {table}`, and graphtap adds it again",
    },
];

/// Selects over [`TABLES`] what [`Violation`] is read from: the number of the first broken
/// requirement, if any, and the roles that messages name.
pub fn violation_sql() -> String {
    let broken = REQUIREMENTS.map(|requirement| requirement.broken.replace("{definer}", DEFINER));
    format!(
        "array_position(array[{}], true),
         array[quote_ident(current_user), c.relowner::regrole::text, {DEFINER}::regrole::text]",
        broken.join(", ")
    )
}

/// A requirement that some table does not meet.
pub struct Violation {
    pub requirement: &'static Requirement,
    /// The current role, the table's owner, and [`DEFINER`].
    roles: Vec<String>,
}

impl Violation {
    pub fn new(number: Option<i32>, roles: Vec<String>) -> Option<Self> {
        let requirement = REQUIREMENTS.get(usize::try_from(number? - 1).ok()?)?;
        Some(Self { requirement, roles })
    }

    pub fn refusal(&self, db: &Connections, publication: &str, schema: &str, table: &str) -> Error {
        let plain = table
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        let table = match plain {
            true => format!("{schema}.{table}"),
            false => format!("{schema}.{}", ident(table)),
        };
        let fill = |text: &str| {
            let fixed = [
                ("{print_sql}", PRINT_SQL),
                ("{publication}", publication),
                ("{table}", &table),
            ];
            let roles = ["{role}", "{owner}", "{definer}"].into_iter();
            let roles = roles.zip(self.roles.iter().map(String::as_str));
            let fill_one = |text: String, (name, value)| text.replace(name, value);
            printable(&fixed.into_iter().chain(roles).fold(text.into(), fill_one))
        };
        db.refusal(fill(self.requirement.cause), fill(self.requirement.remedy))
    }
}
