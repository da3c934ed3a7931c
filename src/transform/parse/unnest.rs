//! `, UNNEST(list) WITH ORDINALITY AS u (item, position)`, which is the only join that needs no state.

use sqlparser::ast::{FunctionArg, FunctionArgExpr, TableFactor};

use super::expression::ExpressionReader;
use super::tokens::{UNNEST_FORM, dotted};
use crate::model::Result;
use crate::transform::syntax::{Name, Unnest};

/// `None` for any other table. sqlparser takes UNNEST for a table function.
pub fn read(expressions: &ExpressionReader<'_>, table: &TableFactor) -> Result<Option<Unnest>> {
    let tokens = expressions.tokens;
    let TableFactor::Table {
        name,
        args: Some(args),
        with_ordinality,
        alias,
        version: None,
        sample: None,
        with_hints,
        ..
    } = table
    else {
        return Ok(None);
    };
    let Name { text, at } = dotted(name);
    if !text.eq_ignore_ascii_case("UNNEST") || !with_hints.is_empty() {
        return Ok(None);
    }
    let fault = |message: &str| tokens.sql.error(at, message).remedy(UNNEST_FORM);
    let [FunctionArg::Unnamed(FunctionArgExpr::Expr(list))] = &args.args[..] else {
        return Err(fault("UNNEST takes one array"));
    };
    let count = 1 + usize::from(*with_ordinality);
    let Some(alias) = alias.as_ref().filter(|alias| alias.columns.len() == count) else {
        return Err(fault(match with_ordinality {
            true => "UNNEST WITH ORDINALITY needs two names: for the item, and for its position",
            false => "UNNEST needs one name, for the item",
        }));
    };
    let columns = alias.columns.iter().map(|column| {
        Ok(Name {
            text: tokens.column_name(&column.name)?,
            at: column.name.span.start,
        })
    });
    Ok(Some(Unnest {
        list: expressions.read(list)?,
        alias: alias.name.value.clone(),
        columns: columns.collect::<Result<_>>()?,
    }))
}
