//! Makes the operators of one transform.

use std::cell::Cell;
use std::rc::Rc;

use sqlparser::tokenizer::Location;

use crate::model::{Result, digest};
use crate::pipeline::Plan;
use crate::transform::expr::Expr;
use crate::transform::facts::{Facts, Inputs, STATE};
use crate::transform::limits::{COLUMNS, OPERATORS};
use crate::transform::relation::{Arm, Operator, OperatorInput, Origin, Relation, Rule};
use crate::transform::sql::Sql;
use crate::transform::types::{Kind, SqlType};

pub struct Operators<'a> {
    pub plan: &'a Plan,
    pub sql: &'a Sql,
    /// Of the transform.
    identity: &'a str,
    count: Cell<usize>,
}

impl<'a> Operators<'a> {
    pub fn new(plan: &'a Plan, sql: &'a Sql, identity: &'a str) -> Self {
        Self {
            plan,
            sql,
            identity,
            count: Cell::new(0),
        }
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    pub fn check_count(&self, count: usize, at: Location) -> Result<()> {
        if count <= OPERATORS {
            return Ok(());
        }
        let message = format!("a stream has more than {OPERATORS} joins, aggregates and rankings");
        Err(self.sql.error(at, message))
    }

    /// The rows of a new operator.
    pub fn add(
        &self,
        (rule, inputs): (Rule, Vec<OperatorInput>),
        fields: Vec<(SqlType, Facts)>,
        keys: Vec<Inputs>,
        at: Location,
    ) -> Result<Relation> {
        self.count.set(self.count() + 1);
        self.check_count(self.count(), at)?;
        if fields.len() > 4 * COLUMNS {
            let message = format!("a select reads more than {} columns", 4 * COLUMNS);
            return Err(self.sql.error(at, message));
        }
        let takes_every_field = inputs.iter().any(|it| it.relation.takes_every_field);
        let operator = Operator {
            id: digest([self.identity, &self.count().to_string()], 32),
            inputs,
            rule,
            keys,
        };
        Ok(Relation {
            names: Vec::new(),
            arms: vec![arm(Origin::Operator(Rc::new(operator)), fields, at)],
            takes_every_field,
            fingerprint: String::new(),
        })
    }
}

/// The fields as they are.
pub fn arm(origin: Origin, fields: Vec<(SqlType, Facts)>, at: Location) -> Arm {
    let field = |(index, (ty, facts))| Expr::of_field(index, ty, facts, at);
    Arm {
        origin,
        filters: Vec::new(),
        expansions: Vec::new(),
        gid: field((fields.len(), (Kind::Text.one(), Facts::reading(STATE)))),
        columns: fields.into_iter().enumerate().map(field).collect(),
        slots: 0,
    }
}
