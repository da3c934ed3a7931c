//! Digests of SQL. Checkpoints store them, so any change here reloads users' sinks. Nothing here
//! borrows the wording of a message, which is free to change.

use super::syntax::{Item, Node, Select, Term};
use super::types::{Bound, Kind, Target};
use crate::model::digest;

const LENGTH: usize = 32;

pub fn of_source(filter: Option<&Node>) -> String {
    digest(filter.map(spell), LENGTH)
}

pub fn of_select(input: &str, select: &Select) -> String {
    let items = select.items.iter().map(|item| match item {
        Item::Star { .. } => "*,".into(),
        Item::Value { node, alias } => {
            let alias = alias.as_deref().unwrap_or_default();
            format!("{}{},", spell(node), name(alias))
        }
    });
    let text: String = items.chain(select.filter.iter().map(spell)).collect();
    digest([input, &text], LENGTH)
}

pub fn of_union(first: &str, second: &str) -> String {
    digest(["UNION ALL", first, second], LENGTH)
}

pub fn with_key(relation: &str, key: &[String]) -> String {
    digest(key.iter().map(String::as_str).chain([relation]), LENGTH)
}

fn name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn spell(node: &Node) -> String {
    let term = match &node.term {
        Term::Column { name: column, .. } => name(column),
        Term::Null => "NULL".into(),
        Term::Boolean(value) => value.to_string(),
        Term::Text(text) => format!("'{}'", text.replace('\'', "''")),
        Term::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
        Term::Cast { target, or_null } => format!("CAST {} {or_null}", cast_target(*target)),
        Term::Number(text) | Term::Call(text) => text.clone(),
    };
    format!("{term}({})", String::from_iter(node.args.iter().map(spell)))
}

fn cast_target(Target { ty, bound }: Target) -> String {
    let item = match ty.kind {
        Kind::Null => "NULL",
        Kind::Boolean => "BOOLEAN",
        Kind::Int => "INT",
        Kind::Int8 => "BIGINT",
        Kind::Integer | Kind::BigInt | Kind::Decimal => "DECIMAL",
        Kind::Text => "STRING",
        Kind::Bytes => "BYTES",
        Kind::Date => "DATE",
        Kind::Timestamp(_) => "TIMESTAMP",
    };
    let size = match (bound, ty.kind) {
        (Bound::Bits(bits @ ..32), _) => format!(" of {bits} bits"),
        (Bound::Digits { whole, scale }, _) => format!("({}, {scale})", whole + scale),
        (Bound::Length { length, padded }, _) if padded => format!(" of exactly {length}"),
        (Bound::Length { length, .. }, _) => format!(" of at most {length}"),
        (_, Kind::Timestamp(digits)) => format!("({digits})"),
        _ => String::new(),
    };
    match ty.list {
        true => format!("ARRAY<{item}>{size}"),
        false => format!("{item}{size}"),
    }
}
