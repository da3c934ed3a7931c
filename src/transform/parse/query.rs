//! Selects, subqueries, WITH and UNION ALL.

use std::collections::HashMap;
use std::rc::Rc;

use sqlparser::ast::{
    self, JoinConstraint, JoinOperator, SelectItem, SelectItemQualifiedWildcardKind, SetExpr,
    SetOperator, SetQuantifier, TableFactor,
};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Location;

use super::expression::ExpressionReader;
use super::tokens::{IN_THE_SINK, Tokens, dotted};
use super::unnest;
use crate::model::Result;
use crate::transform::limits::{ARMS, NESTING};
use crate::transform::syntax::{Input, OutputItem, Query, Select, SyntaxNode};

pub struct QueryReader<'a> {
    tokens: &'a Tokens<'a>,
    /// The WITH queries in sight, by name, the innermost last.
    named: HashMap<String, Vec<Rc<Query>>>,
}

impl<'a> QueryReader<'a> {
    pub fn new(tokens: &'a Tokens<'a>) -> Self {
        Self {
            tokens,
            named: HashMap::new(),
        }
    }

    pub fn query(&mut self, query: &ast::Query) -> Result<Rc<Query>> {
        let mut selects = Vec::new();
        self.arms_of_query(query, &mut selects)?;
        let mut height = 1;
        for select in &selects {
            if let Input::Query(query) = &select.from {
                height = height.max(query.height + 1);
            }
            if height > NESTING {
                return Err(self.tokens.sql.error(
                    select.at,
                    format!("more than {NESTING} selects read one another in a chain"),
                ));
            }
        }
        Ok(Rc::new(Query { selects, height }))
    }

    fn expression(&self, expr: &ast::Expr) -> Result<SyntaxNode> {
        ExpressionReader {
            tokens: self.tokens,
        }
        .read(expr)
    }

    fn arms_of_query(&mut self, query: &ast::Query, arms: &mut Vec<Select>) -> Result<()> {
        let mut declared = Vec::new();
        if let Some(with) = &query.with {
            if with.recursive {
                return Err(self
                    .tokens
                    .refuse(with.with_token.0.span.start, "WITH RECURSIVE"));
            }
            for table in &with.cte_tables {
                let query = self.query(&table.query)?;
                let name = self.alias(&table.alias)?;
                self.named.entry(name.clone()).or_default().push(query);
                declared.push(name);
            }
        }
        self.arms(&query.body, arms)?;
        for name in declared {
            self.named.entry(name).or_default().pop();
        }
        let limit = query.limit_clause.as_ref().map(|clause| match clause {
            ast::LimitClause::LimitOffset {
                limit: None,
                offset: Some(_),
                ..
            } => Keyword::OFFSET,
            _ => Keyword::LIMIT,
        });
        let at = arms.last().map_or(Location::empty(), |select| select.at);
        self.refuse_any(
            at,
            [
                limit,
                query.fetch.as_ref().map(|_| Keyword::FETCH),
                (!query.locks.is_empty() || query.for_clause.is_some()).then_some(Keyword::FOR),
            ],
        )
    }

    fn refuse_any(
        &self,
        from: Location,
        found: impl IntoIterator<Item = Option<Keyword>>,
    ) -> Result<()> {
        match found.into_iter().flatten().next() {
            Some(keyword) => Err(self
                .tokens
                .refuse(self.tokens.find(keyword, from), &format!("{keyword:?}"))
                .remedy(IN_THE_SINK)),
            None => Ok(()),
        }
    }

    fn arms(&mut self, body: &SetExpr, arms: &mut Vec<Select>) -> Result<()> {
        let last = |arms: &[Select]| arms.last().map_or(Location::new(1, 1), |select| select.at);
        match body {
            SetExpr::Select(select) => arms.push(self.select(select)?),
            SetExpr::Query(query) => self.arms_of_query(query, arms)?,
            SetExpr::SetOperation {
                left,
                op,
                set_quantifier,
                right,
            } => {
                self.arms(left, arms)?;
                let keyword = match op {
                    SetOperator::Union if *set_quantifier == SetQuantifier::All => {
                        return self.arms(right, arms);
                    }
                    SetOperator::Union => {
                        let error = self.tokens.refuse(
                            self.tokens.find(Keyword::UNION, last(arms)),
                            "UNION without ALL",
                        );
                        return Err(
                            error.remedy("write UNION ALL, which keeps rows that are alike")
                        );
                    }
                    SetOperator::Except => Keyword::EXCEPT,
                    SetOperator::Intersect => Keyword::INTERSECT,
                    SetOperator::Minus => Keyword::MINUS,
                };
                self.refuse_any(last(arms), [Some(keyword)])?;
            }
            other => {
                let text = other.to_string();
                let word = text.split_whitespace().next().unwrap_or_default();
                let at = self.tokens.start(other);
                return Err(self
                    .tokens
                    .refuse(at, word)
                    .remedy("write a SELECT from a source or a transform"));
            }
        }
        if arms.len() > ARMS {
            return Err(self.tokens.sql.error(
                last(arms),
                format!("a stream unites more than {ARMS} selects"),
            ));
        }
        Ok(())
    }

    fn select(&mut self, select: &ast::Select) -> Result<Select> {
        let at = select.select_token.0.span.start;
        self.tokens.select.set(at);
        self.refuse_any(
            at,
            [
                select.having.as_ref().map(|_| Keyword::HAVING),
                select.qualify.as_ref().map(|_| Keyword::QUALIFY),
                select.top.as_ref().map(|_| Keyword::TOP),
                select.into.as_ref().map(|_| Keyword::INTO),
                select.named_window.first().map(|_| Keyword::WINDOW),
                select.lateral_views.first().map(|_| Keyword::LATERAL),
                select.connect_by.first().map(|_| Keyword::CONNECT),
                select.cluster_by.first().map(|_| Keyword::CLUSTER),
                select.distribute_by.first().map(|_| Keyword::DISTRIBUTE),
                select.sort_by.first().map(|_| Keyword::SORT),
            ],
        )?;
        let join = |other: &TableFactor| {
            self.tokens
                .refuse(self.tokens.start(other), "JOIN")
                .remedy(IN_THE_SINK)
        };
        let mut tables = Vec::new();
        for table in &select.from {
            tables.push(&table.relation);
            for other in &table.joins {
                if other.join_operator != JoinOperator::CrossJoin(JoinConstraint::None) {
                    return Err(join(&other.relation));
                }
                tables.push(&other.relation);
            }
        }
        let Some((table, others)) = tables.split_first() else {
            let error = self.tokens.sql.error(at, "this SELECT has no FROM");
            return Err(error.remedy("name the source or transform that it reads"));
        };
        let unnests = others
            .iter()
            .map(|other| unnest::read(self.tokens, other)?.ok_or_else(|| join(other)));
        let unnests = unnests.collect::<Result<_>>()?;
        let (from, qualifiers) = self.input(table, at)?;
        Ok(Select {
            at,
            items: select
                .projection
                .iter()
                .map(|item| self.item(item, at))
                .collect::<Result<_>>()?,
            from,
            qualifiers,
            unnests,
            filter: select
                .selection
                .as_ref()
                .map(|filter| self.expression(filter))
                .transpose()?,
        })
    }

    fn input(&mut self, table: &TableFactor, at: Location) -> Result<(Input, Vec<String>)> {
        let (input, alias, own_names) = match table {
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
                let own_names = vec![name.text.clone(), last_part.to_owned()];
                let query = self
                    .named
                    .get(&name.text)
                    .and_then(|queries| queries.last());
                let input = query.map_or(Input::Stream(name), |query| Input::Query(query.clone()));
                (input, alias, own_names)
            }
            TableFactor::Derived {
                lateral: false,
                subquery,
                alias,
                sample: None,
            } => (Input::Query(self.query(subquery)?), alias, Vec::new()),
            _ => {
                let error = self
                    .tokens
                    .refuse(self.tokens.find(Keyword::FROM, at), "this kind of FROM");
                return Err(
                    error.remedy("name a source, a transform or a WITH query, or write a subquery")
                );
            }
        };
        let alias = alias.as_ref().map(|alias| self.alias(alias)).transpose()?;
        Ok((input, alias.map_or(own_names, |alias| vec![alias])))
    }

    fn alias(&self, alias: &ast::TableAlias) -> Result<String> {
        if let Some(column) = alias.columns.first() {
            let error = self.tokens.refuse(
                column.name.span.start,
                "a list of column names after an alias",
            );
            return Err(error.remedy("name the columns with AS inside the select"));
        }
        Ok(alias.name.value.clone())
    }

    fn item(&self, item: &SelectItem, at: Location) -> Result<OutputItem> {
        Ok(match item {
            SelectItem::UnnamedExpr(expr) => OutputItem::Value {
                node: self.expression(expr)?,
                alias: None,
            },
            SelectItem::ExprWithAlias { expr, alias } => OutputItem::Value {
                node: self.expression(expr)?,
                alias: Some(self.tokens.column_name(alias)?),
            },
            SelectItem::Wildcard(_) => OutputItem::Star { qualifier: None },
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                OutputItem::Star {
                    qualifier: Some(dotted(name)),
                }
            }
            _ => return Err(self.tokens.refuse(at, "this kind of select list")),
        })
    }
}
