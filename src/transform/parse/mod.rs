//! Text into `syntax` trees, by way of sqlparser. What graphtap does not run is refused here.

mod expression;
mod json;
mod node;
mod query;
mod tokens;
mod unnest;

use std::rc::Rc;

use sqlparser::parser::Parser;

use self::expression::ExpressionReader;
use self::query::QueryReader;
use self::tokens::Tokens;
use super::sql::Sql;
use super::syntax::{Query, SyntaxNode};
use crate::model::Result;

pub fn query(sql: &Sql) -> Result<Rc<Query>> {
    let tokens = &Tokens::new(sql)?;
    let query = tokens.parse(Parser::parse_query)?;
    QueryReader::new(tokens).query(&query)
}

/// `None` if the text is blank.
pub fn predicate(sql: &Sql) -> Result<Option<SyntaxNode>> {
    let tokens = &Tokens::new(sql)?;
    if tokens.is_empty() {
        return Ok(None);
    }
    ExpressionReader { tokens }
        .read(&tokens.parse(Parser::parse_expr)?)
        .map(Some)
}
