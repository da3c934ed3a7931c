//! Which Postgres types hold which of our values, and the casts between them.

use super::errors::explain;
use super::session::Session;
use crate::database::literal;
use crate::model::{Error, Result, Scalar, Type, printable};
use crate::sink::protocol::table::SqlType;

pub fn natural(ty: Type) -> SqlType {
    SqlType {
        full: ty.postgres_name(),
        base: ty.postgres_name(),
    }
}

/// Whether `wide` holds every value of `narrow` exactly.
pub fn holds(wide: &str, narrow: &str) -> bool {
    if let Some((wide, narrow)) = wide.strip_suffix("[]").zip(narrow.strip_suffix("[]")) {
        return holds(wide, narrow);
    }
    wide == narrow
        || matches!(
            (narrow, wide),
            ("integer", "bigint" | "numeric" | "double precision")
                | ("bigint", "numeric")
                | (
                    "integer" | "bigint" | "numeric" | "text",
                    "text" | "character varying"
                )
                | ("timestamp with time zone", "timestamp without time zone")
        )
}

/// SQL that turns `value`, of type `from`, into a value for a column of type `to`.
pub fn cast(value: &str, from: Type, to: &SqlType) -> String {
    let to = to.base.as_str();
    if to == from.postgres_name() {
        return value.into();
    }
    let json = matches!(to, "json" | "jsonb");
    let textual = matches!(
        to.trim_end_matches("[]"),
        "text" | "character varying" | "bpchar"
    );
    let value = match from.scalar {
        Scalar::Bytes if json || textual => {
            let text = Type {
                scalar: Scalar::Text,
                ..from
            };
            let escape = if from.list { r"\\x" } else { r"\x" };
            format!(
                "replace({value}::text, '{escape}', '0x')::{}",
                text.postgres_name()
            )
        }
        _ => value.into(),
    };
    match json && from != Type::of(Scalar::Text) {
        true => format!("to_jsonb({value})::{to}"),
        false => format!("{value}::{to}"),
    }
}

/// Asks Postgres for the type that `schema_override` names, and whether it has the cast.
pub async fn resolve(session: &mut Session, from: Type, name: &str) -> Result<SqlType> {
    let unknown = || {
        Error::definite(format!("the database has no type `{}`", printable(name)))
            .remedy("name a Postgres type, such as jsonb or numeric(78,0)")
    };
    let unless_transient = |cause, error| match explain(cause) {
        cause if cause.is_transient() => cause,
        _ => error,
    };
    // `regtype` takes nothing but a type's name and comments, and this leaves no room for those.
    if !name
        .chars()
        .all(|c| c.is_alphanumeric() || " _.,\"()[]".contains(c))
    {
        return Err(unknown());
    }
    // Only a plan spells out a type with its limits, short of making a column of it.
    let sql = format!(
        "select unnest(array[format_type(coalesce(nullif(typbasetype, 0), oid), -1), format_type(oid, null)])
         from pg_type where oid = {}::regtype;
         explain (verbose, costs off, format json) select null::{name}",
        literal(name)
    );
    let described = session.attempt(&sql, false).await?;
    let described = described.map_err(|cause| unless_transient(cause, unknown()))?;
    let [base, unlimited, plan] = <[String; 3]>::try_from(described).map_err(|_| unknown())?;
    let plan: serde_json::Value = serde_json::from_str(&plan).map_err(|_| unknown())?;
    let output = plan[0]["Plan"]["Output"][0].as_str();
    let full = output.and_then(|output| output.strip_prefix("NULL::"));
    let full = full.map_or(unlimited, String::from);
    let (ty, source) = (SqlType { full, base }, from.postgres_name());
    let sql = format!("select {}", cast(&format!("null::{source}"), from, &ty));
    let no_cast = Error::definite(format!("Postgres cannot cast {source} to {}", ty.full))
        .remedy("convert the value in a transform");
    let castable = session.attempt(&sql, false).await?;
    castable.map_err(|cause| unless_transient(cause, no_cast))?;
    Ok(ty)
}
