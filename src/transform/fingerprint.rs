//! Digests of SQL. Checkpoints store them, so any change here reloads users' sinks. Nothing here
//! borrows the wording of a message, which is free to change.

use super::syntax::{OutputItem, Select, SyntaxNode, Term};
use super::types::{CastBound, CastTarget, Kind};
use crate::model::digest;

const LENGTH: usize = 32;

pub fn of_source(filter: Option<&SyntaxNode>) -> String {
    digest(filter.map(spell), LENGTH)
}

pub fn of_select(input: &str, select: &Select) -> String {
    let items = select.items.iter().map(|item| match item {
        OutputItem::Star {
            qualifier: Some(qualifier),
        } if !select.joins.is_empty() => {
            let mut aliases = select.unnests().map(|unnest| &unnest.alias);
            let index = aliases.position(|alias| *alias == qualifier.text);
            format!("{}.*,", index.map_or(0, |index| index + 1))
        }
        OutputItem::Star { .. } => "*,".into(),
        OutputItem::Value { node, alias } => {
            let alias = alias.as_deref().unwrap_or_default();
            format!("{}{},", spell(node), name(alias))
        }
    });
    let unnests = select.unnests().map(|unnest| {
        let columns = unnest.columns.iter().map(|column| name(&column.text));
        format!(
            "UNNEST({}){},",
            spell(&unnest.list),
            String::from_iter(columns)
        )
    });
    let text: String = items
        .chain(unnests)
        .chain(select.filter.iter().map(spell))
        .collect();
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

fn spell(node: &SyntaxNode) -> String {
    let term = match &node.term {
        Term::Column { name: column, .. } => name(column),
        Term::Null => "NULL".into(),
        Term::Boolean(value) => value.to_string(),
        Term::Text(text) => format!("'{}'", text.replace('\'', "''")),
        Term::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
        Term::Cast { target, or_null } => format!("CAST {} {or_null}", cast_target(*target)),
        Term::Number(text) | Term::Call(text) => text.clone(),
        // A stream with these has state, and its `ParsedStream::identity` in place of a fingerprint.
        Term::Resolved(_)
        | Term::Aggregate(_)
        | Term::RowNumber(_)
        | Term::Exists(_)
        | Term::In(_) => String::new(),
    };
    format!("{term}({})", String::from_iter(node.args.iter().map(spell)))
}

fn cast_target(CastTarget { ty, bound }: CastTarget) -> String {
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
        (CastBound::Bits(bits @ ..32), _) => format!(" of {bits} bits"),
        (CastBound::Digits { whole, scale }, _) => format!("({}, {scale})", whole + scale),
        (CastBound::Length { length, padded }, _) if padded => format!(" of exactly {length}"),
        (CastBound::Length { length, .. }, _) => format!(" of at most {length}"),
        (_, Kind::Timestamp(digits)) => format!("({digits})"),
        _ => String::new(),
    };
    match ty.list {
        true => format!("ARRAY<{item}>{size}"),
        false => format!("{item}{size}"),
    }
}
