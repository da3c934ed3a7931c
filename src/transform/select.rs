//! Plans one select, clause by clause in the order that SQL gives them.

use std::cell::Cell;
use std::rc::Rc;

use super::limits::TOKENS;
use super::project::{self, Items};
use super::relation::Relation;
use super::rows::{Rows, resolved};
use super::sql::Sql;
use super::stateful::{Operators, aggregate, join, rank};
use super::syntax::{Input, Join, JoinOn, Select, SyntaxNode, Table, Term};
use super::{fingerprint, unnest};
use crate::model::Result;

/// Gives the streams and the subqueries that a select reads.
pub trait InputResolver {
    fn input(&mut self, operators: &Operators<'_>, input: &Input) -> Result<Rc<Relation>>;
}

pub struct Planner<'a> {
    inputs: &'a mut dyn InputResolver,
    operators: &'a Operators<'a>,
    sql: &'a Sql,
    copied: Cell<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(inputs: &'a mut dyn InputResolver, operators: &'a Operators<'a>) -> Self {
        Self {
            inputs,
            operators,
            sql: operators.sql,
            copied: Cell::new(0),
        }
    }

    pub fn select(&mut self, select: &Select) -> Result<Relation> {
        let (sql, operators) = (self.sql, self.operators);
        let mut rows = self.from(select)?;
        let fingerprint = fingerprint::of_select(&rows.relation.fingerprint, select);
        let items = project::items(sql, select, &rows)?;
        if let Some(filter) = &select.filter {
            self.filter(&mut rows, filter)?;
        }

        let groups = select
            .groups
            .iter()
            .map(|it| self.item(it, &items, &rows, false));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let order = select.limit.iter().flat_map(|limit| &limit.order);
        let order = order.map(|(node, _)| self.item(node, &items, &rows, true));
        let mut values = [items.nodes.clone(), order.collect::<Result<_>>()?].concat();
        let condition = |node: &Option<SyntaxNode>| {
            node.as_ref()
                .map(|it| self.condition(it, &items, &rows))
                .transpose()
        };
        let (mut having, mut qualify) = (condition(&select.having)?, condition(&select.qualify)?);
        let (selected, ordered) = values.split_at(items.nodes.len());
        if let Some(extra) = ordered
            .iter()
            .find(|it| select.distinct && !selected.contains(it))
        {
            let error = sql.error(
                extra.at,
                "with DISTINCT, ORDER BY takes only what is selected",
            );
            return Err(error.remedy("select it too"));
        }

        if select.is_grouped() {
            for value in values.iter_mut().chain(&mut having).chain(&mut qualify) {
                value.rewrite(&mut |node| {
                    let mut call = matches!(node.term, Term::Aggregate(_)).then(|| node.clone());
                    call.iter_mut()
                        .try_for_each(|call| self.subqueries(&mut rows, call))
                        .map(|()| call)
                })?;
            }
            let readers = values.iter_mut().chain(&mut having).chain(&mut qualify);
            rows = aggregate::group(operators, rows, &groups, readers.collect(), select.at)?;
        }
        if let Some(having) = &having {
            self.filter(&mut rows, having)?;
        }
        for value in values.iter_mut().chain(&mut qualify) {
            self.subqueries(&mut rows, value)?;
        }
        let readers = values.iter_mut().chain(&mut qualify);
        rows = rank::number(operators, rows, readers.collect())?;
        if let Some(qualify) = &qualify {
            rows.filter(sql, qualify)?;
        }

        let columns = values
            .iter()
            .map(|node| Ok((rows.column(sql, node)?, node.at)));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let takes_every_field = items.has_star && rows.relation.takes_every_field;
        let mut relation = project::keep(rows.relation, &columns);
        if select.distinct {
            relation = aggregate::distinct(operators, relation, select.at)?;
        }
        if let Some(limit) = &select.limit {
            relation = rank::limit(operators, relation, limit)?;
        }
        Ok(Relation {
            names: project::number_repeats(items.names),
            arms: relation.arms,
            takes_every_field,
            fingerprint,
        })
    }

    /// An entry of GROUP BY or ORDER BY, which may be the name or the number of a selected column.
    /// Where the input has that name too, ORDER BY `prefers` the selected one.
    fn item(
        &self,
        node: &SyntaxNode,
        items: &Items,
        rows: &Rows,
        prefers: bool,
    ) -> Result<SyntaxNode> {
        if let Term::Number(digits) = &node.term {
            if items.has_gid {
                let error = self.sql.error(
                    node.at,
                    "`_gs_gid` always comes last, so columns have other numbers",
                );
                return Err(error.remedy("write the column's name"));
            }
            let index = digits
                .parse::<usize>()
                .ok()
                .and_then(|it| it.checked_sub(1));
            let item = index.and_then(|index| items.nodes.get(index));
            let message = format!("the select has no column number {digits}");
            return self.copy(item.ok_or_else(|| self.sql.error(node.at, message))?);
        }
        match selected(node, items).filter(|_| prefers) {
            Some(item) => self.copy(item),
            None => self.condition(node, items, rows),
        }
    }

    /// Resolves an expression in which a name that the input lacks may be a selected column's.
    fn condition(&self, node: &SyntaxNode, items: &Items, rows: &Rows) -> Result<SyntaxNode> {
        let mut node = node.clone();
        node.rewrite(&mut |node| match node.term {
            Term::Column { .. } => (rows.scope.resolved(self.sql, node))
                .or_else(|error| self.copy(selected(node, items).ok_or(error)?))
                .map(Some),
            _ => Ok(None),
        })
        .map(|()| node)
    }

    /// A selected column's expression, where another clause names it.
    fn copy(&self, item: &SyntaxNode) -> Result<SyntaxNode> {
        self.copied.set(self.copied.get() + item.all().count());
        if self.copied.get() > TOKENS {
            let message =
                format!("with its aliases spelled out, a select has more than {TOKENS} parts");
            return Err(self.sql.error(item.at, message));
        }
        Ok(item.clone())
    }

    fn table(&mut self, table: &Table) -> Result<Rows> {
        let relation = self.inputs.input(self.operators, &table.input)?;
        self.join(Rows::new(&relation, &table.qualifiers), &table.joins, None)
    }

    fn from(&mut self, select: &Select) -> Result<Rows> {
        let first = self.table(&select.from)?;
        self.join(first, &select.joins, select.filter.as_ref())
    }

    /// `filter` is what WHERE will ask of the joined rows.
    fn join(
        &mut self,
        mut rows: Rows,
        joins: &[Join],
        filter: Option<&SyntaxNode>,
    ) -> Result<Rows> {
        let sql = self.sql;
        let filter = Vec::from_iter(filter.into_iter().flat_map(SyntaxNode::conjuncts));
        let mut early = Vec::from_iter(filter.iter().copied().filter(|it| it.cannot_fail()));
        for (index, step) in joins.iter().enumerate() {
            let (table, kind, on) = match step {
                Join::Table { table, kind, on } => (table, *kind, on),
                Join::Unnest(unnest) => {
                    unnest::apply(sql, unnest, &mut rows)?;
                    continue;
                }
            };
            let mut right = self.table(table)?;
            // A row that WHERE will drop need not be stored, unless its absence would show as NULLs.
            let pads = |join: &Join| matches!(join, Join::Table { kind, .. } if kind.keeps(1));
            if !joins[index..].iter().any(pads) {
                early.retain(|condition| {
                    rows.filter(sql, condition).is_err()
                        && (kind.keeps(0) || right.filter(sql, condition).is_err())
                });
            }
            let scope = rows.scope.join(sql, &right.scope, table.at)?;
            let conditions = match on {
                JoinOn::Using(names) => {
                    rows = join::using(self.operators, [rows, right], scope, kind, names)?;
                    continue;
                }
                JoinOn::Condition(on) => {
                    let conditions = on.conjuncts().into_iter();
                    conditions
                        .map(|it| scope.resolved(sql, it))
                        .collect::<Result<_>>()?
                }
                JoinOn::Filter => {
                    let equalities = filter
                        .iter()
                        .filter(|it| it.is_call("=") && !it.has_subquery());
                    Vec::from_iter(equalities.filter_map(|it| scope.resolved(sql, it).ok()))
                }
            };
            rows = join::join(
                self.operators,
                [rows, right],
                scope,
                kind,
                &conditions,
                table.at,
            )?;
        }
        Ok(rows)
    }

    fn filter(&mut self, rows: &mut Rows, condition: &SyntaxNode) -> Result<()> {
        if !condition.has_subquery() {
            return rows.filter(self.sql, condition);
        }
        let mut conditions = condition.conjuncts();
        conditions.sort_by_key(|condition| !condition.cannot_fail());
        for condition in conditions {
            let mut condition = condition.clone();
            match &condition.term {
                // Here NULL is as good as FALSE, which spares two joins.
                Term::In(_) => condition = self.subquery(rows, &condition, false)?,
                _ => self.subqueries(rows, &mut condition)?,
            }
            rows.filter(self.sql, &condition)?;
        }
        Ok(())
    }

    /// Puts columns of `rows` in place of each EXISTS and IN.
    fn subqueries(&mut self, rows: &mut Rows, node: &mut SyntaxNode) -> Result<()> {
        node.rewrite(&mut |node| match node.term {
            Term::Exists(_) | Term::In(_) => self.subquery(rows, node, true).map(Some),
            _ => Ok(None),
        })
    }

    fn subquery(&mut self, rows: &mut Rows, node: &SyntaxNode, nulls: bool) -> Result<SyntaxNode> {
        let (sql, operators, at) = (self.sql, self.operators, node.at);
        let (Term::Exists(input) | Term::In(input)) = &node.term else {
            return Ok(node.clone());
        };
        let (mut inner, items, correlations) = self.correlated(input)?;
        let exists = |rows: &mut Rows, inner: &Rows, equality: Option<(usize, usize)>| {
            let scope = rows.scope.around(&inner.scope);
            let conditions = correlations.iter().map(|it| scope.resolved(sql, it));
            let mut conditions = conditions.collect::<Result<Vec<_>>>()?;
            conditions.extend(equality.map(|(value, item)| {
                let sides = [value, rows.relation.width() + item];
                SyntaxNode::call("=", sides.map(|index| resolved(index, at)).into())
            }));
            join::exists(operators, rows, inner, scope, &conditions, at)
        };
        let Some(mut value) = node.args.first().cloned() else {
            return exists(rows, &inner, None);
        };
        let [item] = &items[..] else {
            let message = format!(
                "IN needs a select of one column, and this has {}",
                items.len()
            );
            return Err(sql.error(at, message));
        };
        self.subqueries(rows, &mut value)?;
        let (value, item) = (rows.column(sql, &value)?, inner.column(sql, item)?);
        let found = exists(rows, &inner, Some((value, item)))?;
        if !nulls {
            return Ok(found);
        }
        // Without a match, the answer is NULL if any comparison was.
        let is_null = |index| SyntaxNode::call("IS NULL", vec![resolved(index, at)]);
        let has_rows = exists(rows, &inner, None)?;
        inner.filter(sql, &is_null(item))?;
        let has_null = exists(rows, &inner, None)?;
        let value_is_null = SyntaxNode::call("AND", vec![has_rows, is_null(value)]);
        let unknown = SyntaxNode::call("OR", vec![has_null, value_is_null]);
        let [yes, null, no] = [Term::Boolean(true), Term::Null, Term::Boolean(false)]
            .map(|term| SyntaxNode::leaf(term, at));
        Ok(SyntaxNode::call(
            "CASE",
            vec![found, yes, unknown, null, no],
        ))
    }

    /// A subquery's rows, what it selects of them, and its conditions that name the outer select's
    /// columns. Only a select that neither groups nor ranks can have those.
    fn correlated(&mut self, input: &Input) -> Result<(Rows, Vec<SyntaxNode>, Vec<SyntaxNode>)> {
        let is_stateful =
            |it: &SyntaxNode| matches!(it.term, Term::RowNumber(_) | Term::Exists(_) | Term::In(_));
        if let Input::Query(query) = input
            && let [select] = &query.selects[..]
            && !select.is_grouped()
            && select.limit.is_none()
            && select.qualify.is_none()
            && !select.outputs().flat_map(SyntaxNode::all).any(is_stateful)
        {
            let (mut rows, mut correlations) = (self.from(select)?, Vec::new());
            let items = project::items(self.sql, select, &rows)?;
            for condition in select.filter.iter().flat_map(SyntaxNode::conjuncts) {
                match rows.scope.resolved(self.sql, condition) {
                    Ok(own) => self.filter(&mut rows, &own)?,
                    Err(_) => correlations.push(condition.clone()),
                }
            }
            return Ok((rows, items.nodes, correlations));
        }
        let relation = self.inputs.input(self.operators, input)?;
        let items = relation.arms[0].columns.iter().enumerate();
        let items = items.map(|(index, column)| resolved(index, column.at));
        Ok((Rows::new(&relation, &[]), items.collect(), Vec::new()))
    }
}

/// The selected column that a bare name stands for.
fn selected<'a>(node: &SyntaxNode, items: &'a Items) -> Option<&'a SyntaxNode> {
    let Term::Column {
        qualifier: None,
        name,
    } = &node.term
    else {
        return None;
    };
    let index = items.names.iter().position(|own| own == name)?;
    items.nodes.get(index)
}
