//! Selects, WITH, UNION and LIMIT.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use sqlparser::ast::{
    self, Distinct, GroupByExpr, LimitClause, OrderByKind, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator, SetQuantifier,
};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Location;

use super::aggregate::AggregateReader;
use super::expression::ExpressionReader;
use super::from::FromReader;
use super::tokens::{IN_THE_SINK, KEEP_THE_FIRST, Tokens, dotted};
use crate::model::Result;
use crate::transform::limits::{ARMS, COLUMNS, NESTING, TOP_ROWS};
use crate::transform::syntax::{
    Input, Join, JoinOn, Limit, Name, OutputItem, Query, Select, SyntaxNode, Term,
};

pub struct QueryReader<'a> {
    tokens: &'a Tokens<'a>,
    /// The WITH queries in sight, by name, the innermost last.
    named: RefCell<HashMap<String, Vec<Rc<Query>>>>,
}

fn last_place(arms: &[Select]) -> Location {
    arms.last().map_or(Location::new(1, 1), |select| select.at)
}

impl<'a> QueryReader<'a> {
    pub fn new(tokens: &'a Tokens<'a>) -> Self {
        Self {
            tokens,
            named: RefCell::default(),
        }
    }

    pub fn query(&self, query: &ast::Query) -> Result<Rc<Query>> {
        self.unite(self.arms_of_query(query)?)
    }

    fn unite(&self, selects: Vec<Select>) -> Result<Rc<Query>> {
        let mut height = 1;
        for select in &selects {
            for input in select.inputs() {
                if let Input::Query(query) = input {
                    height = height.max(query.height + 1);
                }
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

    /// One select of all the rows of these.
    fn all_of(&self, arms: Vec<Select>) -> Result<Select> {
        let at = last_place(&arms);
        Ok(Select::all_of(self.unite(arms)?, at))
    }

    fn with_expressions<T>(&self, read: impl FnOnce(&ExpressionReader<'_>) -> T) -> T {
        read(&ExpressionReader {
            tokens: self.tokens,
            subquery: &|query| self.query(query),
        })
    }

    fn expression(&self, expr: &ast::Expr) -> Result<SyntaxNode> {
        self.with_expressions(|expressions| expressions.read(expr))
    }

    fn arms_of_query(&self, query: &ast::Query) -> Result<Vec<Select>> {
        let mut declared = Vec::new();
        if let Some(with) = &query.with {
            if with.recursive {
                let at = with.with_token.0.span.start;
                return Err(self.tokens.refuse(at, "WITH RECURSIVE"));
            }
            for table in &with.cte_tables {
                let query = self.query(&table.query)?;
                let name = self.tokens.alias(&table.alias)?;
                let mut named = self.named.borrow_mut();
                named.entry(name.clone()).or_default().push(query);
                declared.push(name);
            }
        }
        let mut arms = self.arms(&query.body)?;
        let at = last_place(&arms);
        let locks = !query.locks.is_empty() || query.for_clause.is_some();
        self.refuse_any(at, [locks.then_some(Keyword::FOR)])?;
        if let Some(limit) = self.limit(query, at)? {
            if !matches!(*query.body, SetExpr::Select(_)) {
                arms = vec![self.all_of(arms)?];
            }
            arms[0].limit = Some(limit);
        }
        for name in declared {
            self.named.borrow_mut().entry(name).or_default().pop();
        }
        Ok(arms)
    }

    fn limit(&self, query: &ast::Query, select: Location) -> Result<Option<Limit>> {
        let find = |keyword| self.tokens.find(keyword, select);
        let (count, offset) = match &query.limit_clause {
            None => (None, None),
            Some(LimitClause::LimitOffset {
                limit,
                offset,
                limit_by,
            }) if limit_by.is_empty() => (limit.as_ref(), offset.as_ref().map(|it| &it.value)),
            Some(_) => {
                return Err(self
                    .tokens
                    .refuse(find(Keyword::LIMIT), "this kind of LIMIT"));
            }
        };
        let fetch = query.fetch.as_ref();
        if fetch.is_some_and(|fetch| {
            count.is_some() || fetch.with_ties || fetch.percent || fetch.quantity.is_none()
        }) {
            return Err(self
                .tokens
                .refuse(find(Keyword::FETCH), "this kind of FETCH"));
        }
        let count = count.or(fetch.and_then(|fetch| fetch.quantity.as_ref()));
        let (keys, count) = match (query.order_by.as_ref().map(|order| &order.kind), count) {
            (Some(OrderByKind::Expressions(keys)), Some(count)) => (keys, count),
            (None, None) if offset.is_none() => return Ok(None),
            (Some(_), _) => {
                let at = find(Keyword::ORDER);
                return Err((self.tokens.refuse(at, "ORDER BY without LIMIT"))
                    .remedy("a sink's rows have no order; drop it, or add a LIMIT"));
            }
            (None, _) => {
                let keyword = match (fetch, count) {
                    (Some(_), _) => Keyword::FETCH,
                    (None, Some(_)) => Keyword::LIMIT,
                    (None, None) => Keyword::OFFSET,
                };
                let name = format!("{keyword:?} without ORDER BY");
                return Err((self.tokens.refuse(find(keyword), &name))
                    .remedy("write ORDER BY … LIMIT, which says which rows come first"));
            }
        };
        let number = |expr: &ast::Expr, most: u32| {
            let node = self.expression(expr)?;
            let number = match &node.term {
                Term::Number(digits) => digits.parse().ok(),
                _ => None,
            };
            let message = format!("this must be a whole number, up to {most}");
            (number.filter(|number| *number <= most))
                .ok_or_else(|| self.tokens.sql.error(node.at, message))
        };
        let reader = AggregateReader {
            tokens: self.tokens,
            expression: &|expr| self.expression(expr),
        };
        let offset = offset.map_or(Ok(0), |offset| number(offset, TOP_ROWS))?;
        Ok(Some(Limit {
            order: reader.order(keys)?,
            offset,
            count: number(count, TOP_ROWS - offset)?,
            at: find(Keyword::ORDER),
        }))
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
                .remedy(match keyword {
                    Keyword::EXCEPT | Keyword::MINUS => "write WHERE NOT EXISTS (SELECT …)",
                    Keyword::INTERSECT => "write WHERE EXISTS (SELECT …)",
                    _ => IN_THE_SINK,
                })),
            None => Ok(()),
        }
    }

    fn arms(&self, body: &SetExpr) -> Result<Vec<Select>> {
        let (left, op, quantifier, right) = match body {
            SetExpr::Select(select) => return Ok(vec![self.select(select)?]),
            SetExpr::Query(query) => return self.arms_of_query(query),
            SetExpr::SetOperation {
                left,
                op,
                set_quantifier,
                right,
            } => (left, op, set_quantifier, right),
            other => {
                let text = other.to_string();
                let word = text.split_whitespace().next().unwrap_or_default();
                return Err((self.tokens.refuse(self.tokens.start(other), word))
                    .remedy("write a SELECT from a source or a transform"));
            }
        };
        let mut arms = self.arms(left)?;
        let refused = match (op, quantifier) {
            (SetOperator::Except, _) => Some(Keyword::EXCEPT),
            (SetOperator::Intersect, _) => Some(Keyword::INTERSECT),
            (SetOperator::Minus, _) => Some(Keyword::MINUS),
            (_, SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None) => None,
            (SetOperator::Union, _) => Some(Keyword::NAME),
        };
        self.refuse_any(last_place(&arms), [refused])?;
        arms.extend(self.arms(right)?);
        if arms.len() > ARMS {
            return Err(self.tokens.sql.too_many_selects(last_place(&arms)));
        }
        Ok(match quantifier {
            SetQuantifier::All => arms,
            _ => vec![Select {
                distinct: true,
                ..self.all_of(arms)?
            }],
        })
    }

    fn select(&self, select: &ast::Select) -> Result<Select> {
        let at = select.select_token.0.span.start;
        self.tokens.select.set(at);
        self.refuse_any(
            at,
            [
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
        if let Some(Distinct::On(_)) = select.distinct {
            let distinct = self.tokens.find(Keyword::DISTINCT, at);
            return Err(self
                .tokens
                .refuse(distinct, "DISTINCT ON")
                .remedy(KEEP_THE_FIRST));
        }
        let groups = match &select.group_by {
            GroupByExpr::Expressions(groups, modifiers) if modifiers.is_empty() => groups,
            _ => {
                let group = self.tokens.find(Keyword::GROUP, at);
                let error = self.tokens.refuse(group, "this kind of GROUP BY");
                return Err(error.remedy("list the columns or expressions"));
            }
        };
        if groups.len() > COLUMNS {
            return Err(self
                .tokens
                .sql
                .error(at, format!("GROUP BY has over {COLUMNS} entries")));
        }
        let (from, joins) = self.with_expressions(|expressions| {
            let reader = FromReader {
                expressions,
                named: &|name| self.named(name),
                at,
            };
            reader.read(&select.from)
        })?;
        let optional =
            |expr: &Option<ast::Expr>| expr.as_ref().map(|expr| self.expression(expr)).transpose();
        let items = select.projection.iter().map(|item| self.item(item, at));
        let groups = groups.iter().map(|group| self.expression(group));
        let select = Select {
            at,
            distinct: select.distinct == Some(Distinct::Distinct),
            items: items.collect::<Result<_>>()?,
            from,
            joins,
            filter: optional(&select.selection)?,
            groups: groups.collect::<Result<_>>()?,
            having: optional(&select.having)?,
            qualify: optional(&select.qualify)?,
            limit: None,
        };
        self.check_equalities(&select).map(|()| select)
    }

    /// What shows without knowing any columns. Planning checks that each compares the two sides.
    fn check_equalities(&self, select: &Select) -> Result<()> {
        for join in &select.joins {
            let Join::Table { table, on, .. } = join else {
                continue;
            };
            let condition = match on {
                JoinOn::Condition(condition) => Some(condition),
                JoinOn::Filter => select.filter.as_ref(),
                JoinOn::Using(_) => continue,
            };
            let mut conjuncts = condition.into_iter().flat_map(SyntaxNode::conjuncts);
            if !conjuncts.any(|conjunct| conjunct.is_call("=")) {
                return Err(self.tokens.sql.no_equality(table.at));
            }
        }
        Ok(())
    }

    fn named(&self, name: Name) -> Input {
        let named = self.named.borrow();
        let query = named.get(&name.text).and_then(|queries| queries.last());
        query.map_or(Input::Stream(name), |query| Input::Query(query.clone()))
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
