//! Text into `syntax` trees, by way of sqlparser. What graphtap does not run is refused here.

mod aggregate;
mod dialect;
mod expression;
mod from;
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

/// Also returns the SQL without its layout and comments.
pub fn query(sql: &Sql) -> Result<(Rc<Query>, Vec<String>)> {
    let tokens = &Tokens::new(sql)?;
    let query = tokens.parse(Parser::parse_query)?;
    Ok((QueryReader::new(tokens).query(&query)?, tokens.words()))
}

/// `None` if the text is blank.
pub fn predicate(sql: &Sql) -> Result<Option<SyntaxNode>> {
    let tokens = &Tokens::new(sql)?;
    if tokens.is_empty() {
        return Ok(None);
    }
    let subquery = &|query: &sqlparser::ast::Query| {
        let error = tokens.refuse(tokens.start(query), "a subquery in a source's filter");
        Err(error.remedy("write it in a transform"))
    };
    ExpressionReader { tokens, subquery }
        .read(&tokens.parse(Parser::parse_expr)?)
        .map(Some)
}
