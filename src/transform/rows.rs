//! The rows that a select works on, with their names, as each of its clauses leaves them.

use sqlparser::tokenizer::Location;

use super::bind::Binder;
use super::expr::Expr;
use super::functions::Param;
use super::relation::Relation;
use super::scope::Scope;
use super::sql::Sql;
use super::syntax::{SyntaxNode, Term};
use crate::model::Result;

#[derive(Clone)]
pub struct Rows {
    /// Its `names` mean nothing here.
    pub relation: Relation,
    pub scope: Scope,
}

impl Rows {
    pub fn new(relation: &Relation, qualifiers: &[String]) -> Self {
        Self {
            scope: Scope::new(&relation.names, qualifiers),
            relation: relation.clone(),
        }
    }

    pub fn filter(&mut self, sql: &Sql, condition: &SyntaxNode) -> Result<()> {
        for arm in &mut self.relation.arms {
            let mut binder = Binder::new(sql, &self.scope, arm);
            let condition = binder.condition(condition)?;
            arm.slots = binder.slots;
            arm.filters.push(condition);
        }
        Ok(())
    }

    /// The column that has this value, which is added without a name if there is none.
    pub fn column(&mut self, sql: &Sql, node: &SyntaxNode) -> Result<usize> {
        self.argument(sql, ("", Param::Any), node)
    }

    /// The same, for a value that must fit a parameter of what is named.
    pub fn argument(
        &mut self,
        sql: &Sql,
        (of, param): (&str, Param),
        node: &SyntaxNode,
    ) -> Result<usize> {
        let mut values: Vec<Expr> = Vec::new();
        for arm in &mut self.relation.arms {
            let mut binder = Binder::new(sql, &self.scope, arm);
            values.push(binder.argument(of, param, node)?.shared(&mut binder.slots));
            arm.slots = binder.slots;
        }
        if let Term::Resolved(index) = node.term {
            return Ok(index);
        }
        let types = values.iter().map(|value| value.ty);
        let ty = types.fold(values[0].ty, |all, own| all.common(own).unwrap_or(all));
        for (arm, value) in self.relation.arms.iter_mut().zip(values) {
            arm.columns.push(Expr { ty, ..value });
        }
        self.scope.names.push(String::new());
        Ok(self.scope.names.len() - 1)
    }
}

/// Refers to a column by its place.
pub fn resolved(index: usize, at: Location) -> SyntaxNode {
    SyntaxNode::leaf(Term::Resolved(index), at)
}
