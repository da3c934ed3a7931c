//! What follows FROM: a stream or a subquery, and those that are joined to it.

use sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Location;

use super::expression::ExpressionReader;
use super::tokens::dotted;
use super::unnest;
use crate::model::Result;
use crate::transform::limits::OPERATORS;
use crate::transform::syntax::{Input, Join, JoinKind, JoinOn, Name, Table};

pub struct FromReader<'a> {
    pub expressions: &'a ExpressionReader<'a>,
    /// A WITH query of that name, or else the stream.
    pub named: &'a dyn Fn(Name) -> Input,
    /// Of the SELECT.
    pub at: Location,
}

impl FromReader<'_> {
    pub fn read(&self, from: &[ast::TableWithJoins]) -> Result<(Table, Vec<Join>)> {
        let sql = self.expressions.tokens.sql;
        let Some(first) = from.first() else {
            let error = sql.error(self.at, "this SELECT has no FROM");
            return Err(error.remedy("name the source or transform that it reads"));
        };
        let mut table = self.table(&first.relation)?;
        // Brackets around the first joins change nothing.
        let mut joins = std::mem::take(&mut table.joins);
        let comma = JoinOperator::CrossJoin(JoinConstraint::None);
        for (index, item) in from.iter().enumerate() {
            if index > 0 {
                joins.push(self.join(&item.relation, &comma)?);
            }
            for join in &item.joins {
                let join = self.join(&join.relation, &join.join_operator)?;
                // The equalities of WHERE can be those of a join only if it pads no row later.
                if let Join::Table { table, kind, .. } = &join
                    && kind.keeps(1)
                    && joins.iter().any(|it| {
                        matches!(
                            it,
                            Join::Table {
                                on: JoinOn::Filter,
                                ..
                            }
                        )
                    })
                {
                    let error = sql.error(
                        table.at,
                        "a RIGHT or FULL JOIN cannot follow a comma or a CROSS JOIN",
                    );
                    return Err(error.remedy("write JOIN … ON in place of that"));
                }
                joins.push(join);
            }
            if joins.len() > OPERATORS {
                return Err(sql.error(self.at, format!("a select has over {OPERATORS} joins")));
            }
        }
        Ok((table, joins))
    }

    fn join(&self, table: &TableFactor, operator: &JoinOperator) -> Result<Join> {
        use JoinOperator as Op;
        let tokens = self.expressions.tokens;
        if let Some(unnest) = unnest::read(self.expressions, table)? {
            return match operator {
                Op::CrossJoin(JoinConstraint::None) => Ok(Join::Unnest(unnest)),
                _ => Err(tokens.refuse_unnest(unnest.list.at)),
            };
        }
        let table = self.table(table)?;
        let unusual = || {
            let error = tokens.refuse(table.at, "this kind of JOIN");
            error.remedy("write JOIN, LEFT JOIN, RIGHT JOIN or FULL JOIN, with ON or USING")
        };
        let (kind, constraint) = match operator {
            Op::Join(on) | Op::Inner(on) | Op::CrossJoin(on) => (JoinKind::Inner, on),
            Op::Left(on) | Op::LeftOuter(on) => (JoinKind::Left, on),
            Op::Right(on) | Op::RightOuter(on) => (JoinKind::Right, on),
            Op::FullOuter(on) => (JoinKind::Full, on),
            _ => return Err(unusual()),
        };
        let on = match constraint {
            JoinConstraint::On(condition) => JoinOn::Condition(self.expressions.read(condition)?),
            JoinConstraint::Using(names) => JoinOn::Using(names.iter().map(dotted).collect()),
            JoinConstraint::None if kind == JoinKind::Inner => JoinOn::Filter,
            _ => return Err(unusual()),
        };
        Ok(Join::Table { table, kind, on })
    }

    fn table(&self, table: &TableFactor) -> Result<Table> {
        let tokens = self.expressions.tokens;
        let (input, alias, mut qualifiers, at) = match table {
            TableFactor::Table {
                name,
                alias,
                args: None,
                version: None,
                sample: None,
                with_ordinality: false,
                with_hints,
                ..
            } if with_hints.is_empty() => {
                let name = dotted(name);
                let last_part = name.text.rsplit('.').next().unwrap_or_default();
                let (own_names, at) = (vec![name.text.clone(), last_part.to_owned()], name.at);
                ((self.named)(name), alias, own_names, at)
            }
            TableFactor::Derived {
                lateral: false,
                subquery,
                alias,
                sample: None,
            } => {
                let query = (self.expressions.subquery)(subquery)?;
                let at = query.selects.first().map_or(self.at, |select| select.at);
                (Input::Query(query), alias, Vec::new(), at)
            }
            TableFactor::NestedJoin {
                table_with_joins,
                alias: None,
            } => {
                let (table, joins) = self.read(std::slice::from_ref(table_with_joins))?;
                return Ok(Table { joins, ..table });
            }
            _ => {
                let at = tokens.find(Keyword::FROM, self.at);
                return Err(tokens
                    .refuse(at, "this kind of FROM")
                    .remedy("name a source, a transform or a WITH query, or write a subquery"));
            }
        };
        if let Some(alias) = alias {
            qualifiers = vec![tokens.alias(alias)?];
        }
        qualifiers.dedup();
        Ok(Table {
            input,
            qualifiers,
            joins: Vec::new(),
            at,
        })
    }
}
